"""Guesses from a smaller model, which draws with the request's own settings and seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from castiron.generate.request import Chunk, Request
from castiron.generate.speculation.payoff import Average, Payoff
from castiron.generate.stepper import Stepper
from castiron.models.buffers import CONTEXT

_PRIOR = 0.7
_RECOVERY = 0.03  # While the model rests, its odds creep back up, so that it is tried again now and then.


@dataclass(eq=False)
class _Shadow:
    """A request as the draft model has it. The two share their list of tokens."""

    request: Request
    odds: Average = field(default_factory=lambda: Average(_PRIOR))
    wanted: int = 0
    guessed_at: int = 0
    guesses: list[int] = field(default_factory=list)


class DraftModel:
    def __init__(self, stepper: Stepper, target: Stepper) -> None:
        own, theirs = stepper.program.compiled, target.program.compiled
        self._stepper, self._scheduler = stepper, stepper.start_over()
        self._context, self._vocab = own.bounds[CONTEXT], own.plan.buffers["history"].shape[1]
        self._size = len(own.plan.regions["weights"]) / len(theirs.plan.regions["weights"])
        self._shadows: dict[Request, _Shadow] = {}

    def forget(self, request: Request) -> None:
        if (shadow := self._shadows.pop(request, None)) and shadow.request.seat >= 0:
            self._scheduler.remove(shadow.request)

    def guess(self, rooms: Mapping[Request, int], payoff: Payoff) -> dict[Request, list[int]]:
        """For each request, as many guesses as pay and as it has room for."""
        cost = 1 + self._size * (1 + payoff.base / len(rooms))  # The requests share each pass over the draft's weights.
        for request, room in rooms.items():
            shadow = self._catch_up(request)
            if max(request.tokens[shadow.request.computed :]) < self._vocab:
                room = min(room, self._context - len(request.tokens))
                while shadow.wanted < room and payoff.takes(shadow.odds.value ** (shadow.wanted + 1), cost):
                    shadow.wanted += 1
            if not shadow.wanted and shadow.odds.value < _PRIOR:
                shadow.odds.note(shadow.odds.value + _RECOVERY)
        self._draw([self._shadows[request] for request in rooms if self._shadows[request].wanted])
        return {request: self._shadows[request].guesses for request in rooms}

    def _catch_up(self, request: Request) -> _Shadow:
        """Score the last guesses. Those that came true are in the cache already, but for the final one."""
        if not (shadow := self._shadows.get(request)):
            twin = Request(request.tokens, request.limit, request.sampling)
            twin.prompt_length = request.prompt_length
            shadow = self._shadows[request] = _Shadow(twin)
        cached = shadow.guessed_at
        for guess, token in zip(shadow.guesses, request.tokens[cached:], strict=False):
            shadow.odds.note(guess == token)
            if guess != token:
                break
            cached += 1
        if shadow.guesses:
            cached = min(cached, shadow.guessed_at + len(shadow.guesses) - 1, len(request.tokens) - 1)
            if shadow.request.seat >= 0 and shadow.request.computed == shadow.guessed_at:
                self._scheduler.advance(shadow.request, cached)
        shadow.wanted, shadow.guessed_at, shadow.guesses = 0, len(request.tokens), []
        return shadow

    def _draw(self, shadows: Sequence[_Shadow]) -> None:
        scheduler, by_twin = self._scheduler, {shadow.request: shadow for shadow in shadows}
        scheduler.waiting.extend(twin for twin in by_twin if twin.seat < 0)
        while shadows and (chunks := scheduler.schedule(only=by_twin)):
            self._run(chunks, by_twin)
            for chunk in chunks:
                scheduler.advance(chunk.request, chunk.stop)
        scheduler.waiting.clear()
        while chunks := list(filter(None, map(self._next_chunk, shadows))):
            self._run(chunks, by_twin)

    def _next_chunk(self, shadow: _Shadow) -> Chunk | None:
        twin, stop = shadow.request, shadow.guessed_at + len(shadow.guesses)
        if 0 < len(shadow.guesses) < shadow.wanted and twin.seat >= 0 and self._scheduler.reserve(twin, stop):
            return Chunk(twin, stop - 1, stop, 1, shadow.guesses[-1:])
        return None

    def _run(self, chunks: Sequence[Chunk], by_twin: Mapping[Request, _Shadow]) -> None:
        tokens, _ = self._stepper.launch(chunks)()
        for chunk, token in zip((each for each in chunks if each.outputs), tokens.tolist(), strict=True):
            by_twin[chunk.request].guesses[chunk.stop - len(chunk.request.tokens) :] = [token]
