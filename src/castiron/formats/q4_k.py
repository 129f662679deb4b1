"""Q4_K: eight groups of four-bit codes. Each has a six-bit scale and minimum, in f16 steps. 4.5 bits a value."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from castiron.formats import codes
from castiron.formats.base import BYTE, HALF, WORD, BlockFormat, Group
from castiron.ir.formula import Expr, to_float


def nibbles_of(words: Sequence[Expr], group: int) -> list[Expr]:
    return codes.bits_of_bytes(words[group // 2 * 8 :][:8], group % 2 * 4, 4)


def arrange_groups(head: Sequence[Expr], groups: Sequence[Sequence[Expr]]) -> list[Expr]:
    """A group's byte holds its scale and the low two bits of its minimum. A shared word holds the other four."""
    scale_step, minimum_step, *words = head
    stored = [word >> shift & 0xFF for word in words for shift in range(0, 32, 8)]
    scales = [each & 63 for each in stored[:4]] + [stored[8 + i] & 15 | stored[i] >> 6 << 4 for i in range(4)]
    minima = [each & 63 for each in stored[4:8]] + [stored[8 + i] >> 4 | stored[4 + i] >> 6 << 4 for i in range(4)]
    own = [each for i, packed in enumerate(groups) for each in (*packed, scales[i] | (minima[i] & 3) << 6)]
    return [*own, reduce(or_, (each >> 2 << 4 * i for i, each in enumerate(minima))), scale_step, minimum_step]


def _arrange(*items: Expr) -> list[Expr]:
    return arrange_groups(items[:5], [codes.pack(nibbles_of(items[5:], group), 4) for group in range(8)])


def _unpack(index: Expr, *fields: Expr) -> Group:
    *packed, byte, minima, scale_step, minimum_step = fields
    minimum = (minima >> 4 * index & 15) << 2 | byte >> 6
    return Group(codes.unpack(packed), [scale_step * to_float(byte & 63)], [-minimum_step * to_float(minimum)])


FORMAT = BlockFormat(
    name="q4_k",
    bits=4,
    groups=8,
    stored=[HALF, HALF, *[WORD] * (3 + 32)],
    own=[*[WORD] * 4, BYTE],
    shared=[WORD, HALF, HALF],
    arrange=_arrange,
    unpack=_unpack,
)
