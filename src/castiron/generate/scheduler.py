"""Decides which tokens each step computes. Touches no tensor."""

from collections import deque
from collections.abc import Container, Sequence

from castiron.generate.pages import PagePool
from castiron.generate.request import Chunk, Request
from castiron.primitives import PAGE_TOKENS


class Scheduler:
    """First come, first served. When pages run short, the newest request gives its own up and starts over later.

    Those that decode are older than those that still read their prompts, so they have a place in every step.
    """

    def __init__(self, pool: PagePool, seats: int, step_tokens: int, step_outputs: int) -> None:
        self.pool, self._step_tokens, self._step_outputs = pool, step_tokens, step_outputs
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._free_seats = list(reversed(range(seats)))

    def schedule(self, only: Container[Request] | None = None) -> list[Chunk]:
        """The next step. Requests that are not in `only` keep their places and rest."""
        chunks: list[Chunk] = []
        self._tokens, self._outputs = self._step_tokens, self._step_outputs  # What the step still has room for.
        self._lent_seats = turn = 0
        while self._tokens and self._outputs and (turn < len(self.running) or self._admit(chunks)):
            request, turn = self.running[turn], turn + 1
            if only is not None and request not in only:
                continue
            start, first_output = request.computed, max(request.computed, request.first_output)
            stop = min(request.length, start + self._tokens, first_output + self._outputs)
            if not self._grow(request, stop):
                break
            if stop > start:
                chunks.append(Chunk(request, start, stop, max(stop - first_output, 0)))
                self._tokens, self._outputs = self._tokens - (stop - start), self._outputs - chunks[-1].outputs
        return chunks

    def room_to_guess(self, request: Request) -> int:
        """How many more tokens the step just scheduled could take after the request's own, at nobody's expense."""
        seats = len(self._free_seats) - self._lent_seats if request.sampling.penalized else self._tokens
        slots = (len(request.pages) + self.pool.free) * PAGE_TOKENS
        return min(self._tokens, self._outputs, seats, min(slots, request.limit - 1) - request.length)

    def with_guesses(self, chunk: Chunk, guesses: Sequence[int]) -> Chunk:
        request, count = chunk.request, len(guesses)
        spare_seats = self._free_seats[self._lent_seats :][:count] if request.sampling.penalized else []
        self._tokens, self._outputs = self._tokens - count, self._outputs - count
        self._lent_seats += len(spare_seats)
        self.reserve(request, chunk.stop + count)
        return Chunk(request, chunk.start, chunk.stop + count, chunk.outputs + count, guesses, spare_seats)

    def reserve(self, request: Request, length: int) -> bool:
        """Take free pages for `length` tokens. False if there were too few."""
        while (short := len(request.pages) * PAGE_TOKENS < length) and self.pool.free:
            request.pages.append(self.pool.take())
        return not short

    def advance(self, request: Request, computed: int) -> None:
        """Record that the cache holds so many of the request's tokens."""
        for index in range(request.computed // PAGE_TOKENS, computed // PAGE_TOKENS):
            self.pool.publish(request.tokens, request.pages, index)
        request.computed = computed

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._unseat(request)
        else:
            self.waiting.remove(request)

    def _admit(self, chunks: Sequence[Chunk]) -> bool:
        if not self.waiting or not self._free_seats or self.waiting[0].awaited:
            return False
        request = self.waiting[0]
        reusable = request.tokens[: request.first_output]
        known = self.pool.take_prefix(reusable)
        fits = (len(known) + self.pool.free) * PAGE_TOKENS >= len(request.tokens)
        if not fits or self._is_being_computed(reusable, (len(known) + 1) * PAGE_TOKENS, chunks):
            self.pool.release(known)
            return False
        request.pages, request.computed, request.seat = known, len(known) * PAGE_TOKENS, self._free_seats.pop()
        request.reused = request.reused if request.logprobs else request.computed
        self.running.append(self.waiting.popleft())
        return True

    def _is_being_computed(self, tokens: list[int], end: int, chunks: Sequence[Chunk]) -> bool:
        """Whether waiting one step would bring the page that ends here, as it does for several answers to a prompt."""
        ending = (chunk.request.tokens for chunk in chunks if chunk.start < end <= min(chunk.stop, len(tokens)))
        return self.pool.remembers and any(other[:end] == tokens[:end] for other in ending)

    def _grow(self, request: Request, length: int) -> bool:
        """Find pages for `length` tokens. False if the request had to give way itself."""
        while not self.reserve(request, length):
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
