"""Q5_1: 32 codes of five bits, with an f16 scale and an f16 bias. 6 bits a value."""

from castiron.formats import q4_1, q5_0
from castiron.formats.base import HALF, WORD, BlockFormat
from castiron.ir.formula import Expr


def _arrange(scale: Expr, bias: Expr, *words: Expr) -> list[Expr]:
    return [*q5_0.arrange(scale, *words), bias]


FORMAT = BlockFormat(
    name="q5_1",
    bits=5,
    stored=[HALF, HALF, *[WORD] * 5],
    own=[*[WORD] * 5, HALF, HALF],
    arrange=_arrange,
    unpack=q4_1.unpack,
)
