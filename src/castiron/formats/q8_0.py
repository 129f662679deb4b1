"""Q8_0, as GGUF stores it: 32 signed bytes and one f16 scale, 8.5 bits a value."""

from functools import reduce

from castiron.formats.base import HALF, WORD, BlockFormat, Group
from castiron.formats.codes import EACH_BYTE, join_bytes
from castiron.ir.formula import Expr, bits_of, from_bits, maximum, to_float, to_word, where


def magnitude(x: Expr) -> Expr:
    """As a word. Words order as the floats do, except that NaN is the largest and so spreads to the scale."""
    return bits_of(x) & 0x7FFFFFFF


def scale_and_inverse(peak: Expr) -> tuple[Expr, Expr]:
    """For a block whose largest `magnitude` is `peak`. A scale too small to invert gives zero codes."""
    scale = from_bits(peak) / 127.0
    return scale, where(scale > 1e-37, 1.0 / scale, 0.0)


def _round_half_away(x: Expr) -> Expr:
    whole = to_word(x)
    return whole + to_word(2.0 * (x - to_float(whole)))


def _encode(*values: Expr) -> list[Expr]:
    scale, inverse = scale_and_inverse(reduce(maximum, map(magnitude, values)))
    return [scale, *join_bytes([_round_half_away(value * inverse) for value in values])]


def _arrange(scale: Expr, *words: Expr) -> list[Expr]:
    return [*(word ^ 128 * EACH_BYTE for word in words), scale]


def _unpack(_: Expr, *fields: Expr) -> Group:
    return Group(fields[:8], fields[8:])


FORMAT = BlockFormat(
    name="q8_0",
    bits=8,
    zero=128,
    stored=[HALF, *[WORD] * 8],
    own=[*[WORD] * 8, HALF],
    arrange=_arrange,
    unpack=_unpack,
    encode=_encode,
)
