"""Guesses from the text itself."""

from collections.abc import Iterator

from castiron.generate.speculation.payoff import Average

_KEY_LENGTHS = (4, 2, 1)
_PRIORS = (0, 0.15, 0.35, 0.55, 0.75, 0.85)  # By the bit length of a match's length.
_LONG_MATCH = 1 << (len(_PRIORS) - 2)


class Lookup:
    """Expects the text to go on as it did when it last ended this way.

    It scores a guess at every token, whether or not the step took it, so its odds stay true while it backs off.
    """

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` may grow."""
        self._tokens, self._seen = tokens, len(tokens)
        self._odds = [Average(prior) for prior in _PRIORS]
        self._ends: dict[tuple[int, ...], int] = {}  # Where each short run of tokens last ended.
        for length in _KEY_LENGTHS:
            runs = zip(*(tokens[first:-1] for first in range(length)), strict=False)
            self._ends.update(zip(runs, range(length, len(tokens)), strict=True))
        self._source = self._matched = 0  # The text ends with the `matched` tokens before `source`.
        self._extend()

    def guesses(self) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and all before it come true."""
        tokens = self._tokens
        while self._seen < len(tokens):
            hit = self._matched > 0 and tokens[self._source] == tokens[self._seen]
            self._odds_after(self._matched).note(hit)
            self._source, self._matched = (self._source + 1, self._matched + 1) if hit else (0, 0)
            self._seen += 1
            self._extend()
        chance, ahead, period = 1.0, 0, len(tokens) - self._source
        while self._matched:
            chance *= self._odds_after(self._matched + ahead).value
            yield tokens[self._source + ahead % period], chance
            ahead += 1

    def _odds_after(self, matched: int) -> Average:
        return self._odds[min(matched, _LONG_MATCH).bit_length()]

    def _extend(self) -> None:
        """Index the newest token, and move to a longer match if there is one."""
        tokens, end = self._tokens, self._seen
        for length in (each for each in _KEY_LENGTHS if each <= end):
            key = tuple(tokens[end - length : end])
            if length > self._matched and (source := self._ends.get(key)):
                while length < min(source, _LONG_MATCH) and tokens[source - length - 1] == tokens[end - length - 1]:
                    length += 1
                self._source, self._matched = source, length
            self._ends[key] = end
