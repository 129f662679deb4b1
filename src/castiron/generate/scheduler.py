"""Decides which tokens each step computes. Touches no tensor."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from castiron.generate.pages import PagePool
from castiron.generate.sampling import Sampling
from castiron.primitives import PAGE_TOKENS


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, then what has been generated.
    limit: int  # On the length of `tokens`.
    sampling: Sampling = field(default_factory=Sampling)
    end_ids: frozenset[int] = frozenset()
    on_logits: Callable[[int, Any], None] | None = None  # If set, gets the logits from each position on, and no more.
    logprobs: list[float] = field(default_factory=list)  # One for each generated token.
    finish_reason: str | None = None  # Any thread may set it, to end the request.

    computed: int = 0  # How many of the tokens are in the cache.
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

    def settle(self) -> None:
        """End the request if its tokens say so. This also mends one whose step was interrupted."""
        del self.logprobs[len(self.tokens) - self.prompt_length :]
        if self.logprobs and self.tokens[-1] in self.end_ids:
            self.finish_reason = self.finish_reason or "stop"
        elif len(self.tokens) == self.limit and not self.on_logits:
            self.finish_reason = self.finish_reason or "length"


class Chunk(NamedTuple):
    """A request's part of a step: positions `start` to `stop`, of which the last `outputs` get logits."""

    request: Request
    start: int
    stop: int
    outputs: int


class Scheduler:
    """First come, first served. When pages run short, the newest request gives its own up and starts over later."""

    def __init__(self, pool: PagePool, seats: int, step_tokens: int, step_outputs: int) -> None:
        self.pool, self._step_tokens, self._step_outputs = pool, step_tokens, step_outputs
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._free_seats = list(reversed(range(seats)))

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        tokens, outputs = self._step_tokens, self._step_outputs
        while tokens and outputs and (len(chunks) < len(self.running) or self._admit()):
            request = self.running[len(chunks)]
            count = min(request.length - request.computed, min(tokens, outputs) if request.on_logits else tokens)
            stop = request.computed + count
            if not self._grow(request, stop):
                break
            wanted = count if request.on_logits else int(stop == request.length)
            chunks.append(Chunk(request, request.computed, stop, wanted))
            tokens, outputs = tokens - count, outputs - wanted
        return chunks

    def advance(self, chunk: Chunk) -> None:
        """Record that a chunk was computed."""
        request = chunk.request
        for index in range(chunk.start // PAGE_TOKENS, chunk.stop // PAGE_TOKENS):
            self.pool.publish(request.tokens, request.pages, index)
        request.computed = chunk.stop

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._unseat(request)
        else:
            self.waiting.remove(request)

    def _admit(self) -> bool:
        if not self.waiting or not self._free_seats or self.waiting[0].awaited:
            return False
        request = self.waiting[0]
        # The last token is always computed, as its logits are needed.
        known = [] if request.on_logits else self.pool.take_prefix(request.tokens[:-1])
        if (len(known) + self.pool.free) * PAGE_TOKENS < len(request.tokens):
            self.pool.release(known)
            return False
        request.pages, request.computed, request.seat = known, len(known) * PAGE_TOKENS, self._free_seats.pop()
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, request: Request, length: int) -> bool:
        """Find pages for `length` tokens. False if the request had to give way itself."""
        while len(request.pages) * PAGE_TOKENS < length:
            if self.pool.free:
                request.pages.append(self.pool.take())
                continue
            newest = self.running[-1]
            self._unseat(newest)
            self.waiting.appendleft(newest)
            if newest is request:
                return False
        return True

    def _unseat(self, request: Request) -> None:
        self.running.remove(request)
        self.pool.release(request.pages)
        self._free_seats.append(request.seat)
        request.pages, request.seat = [], -1
