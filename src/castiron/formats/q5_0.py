"""Q5_0: 32 codes of five bits around 16, and one f16 scale. 5.5 bits a value."""

from castiron.formats import codes, q4_0
from castiron.formats.base import HALF, WORD, BlockFormat
from castiron.ir.formula import Expr


def arrange(scale: Expr, fifths: Expr, *nibbles: Expr) -> list[Expr]:
    return [*codes.pack(codes.with_high_bits(codes.stored_nibbles(nibbles), codes.spread(fifths)), 5), scale]


FORMAT = BlockFormat(
    name="q5_0",
    bits=5,
    zero=16,
    stored=[HALF, *[WORD] * 5],
    own=[*[WORD] * 5, HALF],
    arrange=arrange,
    unpack=q4_0.unpack,
)
