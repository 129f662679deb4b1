"""Adds guesses to a step."""

from itertools import islice

from castiron.generate.request import Chunk, Request
from castiron.generate.scheduler import Scheduler
from castiron.generate.speculation.draft_model import DraftModel
from castiron.generate.speculation.lookup import Lookup
from castiron.generate.speculation.payoff import Payoff, StepCost

_MOST_GUESSES = 15


class Speculator:
    """The text's own guesses cost nothing to make, so the draft model is asked only where the text has none."""

    def __init__(self, scheduler: Scheduler, draft: DraftModel | None) -> None:
        self._scheduler, self._draft = scheduler, draft
        self._lookups: dict[Request, Lookup] = {}
        self._cost = StepCost()

    def forget(self, request: Request) -> None:
        self._lookups.pop(request, None)
        if self._draft:
            self._draft.forget(request)

    def extend(self, chunks: list[Chunk]) -> list[Chunk]:
        scheduler, by_request = self._scheduler, {chunk.request: chunk for chunk in chunks}
        payoff, unguessed = Payoff(sum(chunk.stop - chunk.start for chunk in chunks), self._cost.base), list[Request]()
        for request, chunk in by_request.items():
            # A first token waits for nothing, and a constraint must see each token before the next is drawn.
            if request.speculate and request.logprobs and chunk.outputs and not request.constraint:
                if guesses := self._look_up(request, payoff):
                    by_request[request] = scheduler.with_guesses(chunk, guesses)
                else:
                    unguessed.append(request)
        if self._draft and unguessed:
            for request, guesses in self._draft.guess({each: self._room(each) for each in unguessed}, payoff).items():
                by_request[request] = scheduler.with_guesses(by_request[request], guesses[: self._room(request)])
        return list(by_request.values())

    def note_time(self, chunks: list[Chunk], seconds: float) -> None:
        if all(chunk.outputs == chunk.stop - chunk.start == 1 + len(chunk.guesses) for chunk in chunks):
            self._cost.note(len(chunks), sum(chunk.outputs for chunk in chunks), seconds)

    def _room(self, request: Request) -> int:
        return min(self._scheduler.room_to_guess(request), _MOST_GUESSES)

    def _look_up(self, request: Request, payoff: Payoff) -> list[int]:
        if request not in self._lookups:
            self._lookups[request] = Lookup(request.tokens)
        guesses = []
        for token, chance in islice(self._lookups[request].guesses(), self._room(request)):
            if not payoff.takes(chance):
                break
            guesses.append(token)
        return guesses
