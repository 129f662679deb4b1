"""bf16: the upper half of an f32."""

from castiron.ir.formula import Expr, bits_of, where


def round_to_bf16(x: Expr) -> Expr:
    """To nearest, ties to even. The result is the low half of a word."""
    bits = bits_of(x)
    is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
    return where(is_nan, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
