"""A long document in passages that can be tokenised apart."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from castiron.data.source import BLOCK
from castiron.text import Tokenizer

_SEAMS = [re.compile(pattern) for pattern in (r"(?<=\n)", r"(?= )", r"")]  # From best to worst.
_TRIES = 16
_SEARCHED = 4096
_MARGIN = 128  # More characters than a token is likely to depend on.


class Passage(NamedTuple):
    text: str
    opens: bool
    closes: bool


def passages(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Passage]:
    text, opens = "", True
    for block in blocks:
        if len(text) >= BLOCK:
            seam = _find_seam(text, tokenizer)
            yield Passage(text[:seam], opens, closes=False)
            text, opens = text[seam:], False
        text += block
    yield Passage(text, opens, closes=True)


def _find_seam(text: str, tokenizer: Tokenizer) -> int:
    """A place near the end where a cut changes no id. Tokenizers differ in that, so this one is asked."""
    for pattern in _SEAMS:
        for found in islice(pattern.finditer(text, len(text) - _SEARCHED, len(text) - _MARGIN), _TRIES):
            seam = found.start()
            before, after = text[seam - _MARGIN : seam], text[seam : seam + _MARGIN]
            left, right, whole = tokenizer.encode_batch([before, after, before + after])
            if left + right == whole:
                return seam
    return text.rfind("\n", -_SEARCHED) + 1 or len(text)
