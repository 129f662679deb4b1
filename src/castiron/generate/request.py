"""A sequence in the making, and its part in a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from castiron.errors import CastironError
from castiron.generate.sampling import Sampling
from castiron.ir.dtypes import Array

Watcher = Callable[[int, Array, Array], None]  # Gets a position, logits [rows, vocab] from it on, and their log-sums.
Constraint = Callable[[Sequence[int]], Array]  # From the tokens so far to a bit for each token that may follow.


class BrokenModel(CastironError):
    """No fault of the request."""


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, then what has been generated.
    limit: int  # On the length of `tokens`.
    sampling: Sampling = field(default_factory=Sampling)
    end_ids: frozenset[int] = frozenset()
    speculate: bool = False
    constraint: Constraint | None = None
    watcher: Watcher | None = None
    watched: int = 0  # The first position whose logits the watcher still wants.
    logprobs: list[float] = field(default_factory=list)  # One for each generated token.
    finish_reason: str | None = None  # Any thread may set it, to end the request.
    failure: CastironError | None = None  # What went wrong, if the reason is "error".

    computed: int = 0  # How many of the tokens are in the cache.
    reused: int = 0  # How many of the prompt's were there already.
    awaited: int = 0  # 1 while the device holds a drawn token that `tokens` still lacks.
    pages: list[int] = field(default_factory=list)
    seat: int = -1

    def __post_init__(self) -> None:
        self.prompt_length = self.read = len(self.tokens)  # The caller has seen the tokens up to `read`.

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read

    @property
    def first_output(self) -> int:
        """The first position whose logits are needed."""
        return min(self.watched, self.length - 1) if self.watcher else self.length - 1

    @property
    def needs_host(self) -> bool:
        """Whether the host must see a step's results before it can start the next."""
        return bool(not self.logprobs or self.speculate or self.constraint or self.watcher)

    def settle(self) -> None:
        """End the request if its tokens say so. This also mends one whose step was interrupted."""
        del self.logprobs[len(self.tokens) - self.prompt_length :]
        if self.logprobs and self.tokens[-1] in self.end_ids:
            self.finish_reason = self.finish_reason or "stop"
        elif len(self.tokens) == self.limit and not (self.watcher and self.watched < self.prompt_length):
            self.finish_reason = self.finish_reason or "length"

    def fail(self, error: CastironError) -> None:
        self.failure, self.finish_reason = error, "error"


class Chunk(NamedTuple):
    """A request's part of a step: positions `start` to `stop`, of which the last `outputs` get logits."""

    request: Request
    start: int
    stop: int
    outputs: int
    guesses: Sequence[int] = ()  # The tokens at the last positions, beyond the request's own.
    spare_seats: Sequence[int] = ()  # One for each guess, if penalties give each a history of its own.
