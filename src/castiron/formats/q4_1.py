"""Q4_1: 32 codes of four bits, with an f16 scale and an f16 bias. 5 bits a value."""

from castiron.formats import codes, q4_0
from castiron.formats.base import HALF, WORD, BlockFormat, Group
from castiron.ir.formula import Expr


def _arrange(scale: Expr, bias: Expr, *nibbles: Expr) -> list[Expr]:
    return [*q4_0.arrange(scale, *nibbles), bias]


def unpack(_: Expr, *fields: Expr) -> Group:
    *packed, scale, bias = fields
    return Group(codes.unpack(packed), [scale], [bias])


FORMAT = BlockFormat(
    name="q4_1",
    bits=4,
    stored=[HALF, HALF, *[WORD] * 4],
    own=[*[WORD] * 4, HALF, HALF],
    arrange=_arrange,
    unpack=unpack,
)
