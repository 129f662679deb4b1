"""Q4_0: 32 codes of four bits around 8, and one f16 scale. 4.5 bits a value."""

from functools import reduce

from castiron.formats import codes, q8_0
from castiron.formats.base import HALF, WORD, BlockFormat, Group
from castiron.ir.formula import Expr, to_word, where


def _encode(*values: Expr) -> list[Expr]:
    """The value that is furthest from zero gets the code 0."""
    scale = reduce(lambda peak, x: where(q8_0.magnitude(x) > q8_0.magnitude(peak), x, peak), values) * -0.125
    inverse = where(abs(scale) > 1e-37, 1.0 / scale, 0.0)
    levels = [to_word(value * inverse + 8.5) for value in values]
    words = codes.join_bytes([level - (level >> 4) for level in levels])  # 16 becomes 15.
    return [scale, *codes.with_high_bits(words[:4], words[4:])]


def arrange(scale: Expr, *nibbles: Expr) -> list[Expr]:
    return [*codes.pack(codes.stored_nibbles(nibbles), 4), scale]


def unpack(_: Expr, *fields: Expr) -> Group:
    return Group(codes.unpack(fields[:-1]), fields[-1:])


FORMAT = BlockFormat(
    name="q4_0",
    bits=4,
    zero=8,
    stored=[HALF, *[WORD] * 4],
    own=[*[WORD] * 4, HALF],
    arrange=arrange,
    unpack=unpack,
    encode=_encode,
)
