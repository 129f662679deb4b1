"""Guesses from the text itself."""

import sys
from collections.abc import Iterator

from castiron.generate.speculation.payoff import Average

_KEY_LENGTHS = (4, 2, 1)
_PRIORS = (0, 0.15, 0.35, 0.55, 0.75, 0.85)  # By the bit length of a match's length.
_LONG_MATCH = 1 << (len(_PRIORS) - 2)


def _letter(token: int) -> str:
    return chr(token % sys.maxunicode)


class Lookup:
    """Expects the text to go on as it did when it last ended this way.

    It scores a guess at every token, whether or not the step took it, so its odds stay true while it backs off.
    """

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` may grow."""
        self._tokens = tokens
        self._odds = [Average(prior) for prior in _PRIORS]
        self._text = "".join(map(_letter, tokens))  # A search of this is so quick that it needs no index.
        self._source = self._matched = 0  # The text ends with the `matched` tokens before `source`.
        self._find_longer_match()

    def guesses(self) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and all before it come true."""
        tokens = self._tokens
        for token in tokens[len(self._text) :]:
            hit = self._matched > 0 and tokens[self._source] == token
            self._odds_after(self._matched).note(hit)
            self._source, self._matched = (self._source + 1, self._matched + 1) if hit else (0, 0)
            self._text += _letter(token)
            self._find_longer_match()
        chance, ahead, period = 1.0, 0, len(tokens) - self._source
        while self._matched:
            chance *= self._odds_after(self._matched + ahead).value
            yield tokens[self._source + ahead % period], chance
            ahead += 1

    def _odds_after(self, matched: int) -> Average:
        return self._odds[min(matched, _LONG_MATCH).bit_length()]

    def _find_longer_match(self) -> None:
        text, end = self._text, len(self._text)
        for length in (each for each in _KEY_LENGTHS if self._matched < each < end):
            if (start := text.rfind(text[-length:], 0, end - 1)) >= 0:
                source = start + length
                while length < min(source, _LONG_MATCH) and text[source - length - 1] == text[end - length - 1]:
                    length += 1
                self._source, self._matched = source, length
