"""Q6_K: 256 codes of six bits around 32. Each 16 have a signed byte for a scale, in f16 steps. 6.6 bits a value."""

from castiron.formats import codes
from castiron.formats.base import HALF, SHORT, WORD, BlockFormat, Group
from castiron.ir.formula import Expr, to_float


def _arrange(*items: Expr) -> list[Expr]:
    nibbles, tops, scales, step = items[:32], items[32:48], items[48:52], items[52]
    fields = []
    for group in range(8):
        half, quarter = divmod(group, 4)
        lows = codes.bits_of_bytes(nibbles[16 * half + quarter % 2 * 8 :][:8], quarter // 2 * 4, 4)
        highs = codes.bits_of_bytes(tops[8 * half :][:8], 2 * quarter, 2)
        fields += [*codes.pack(codes.with_high_bits(lows, highs), 6), scales[group // 2] >> group % 2 * 16 & 0xFFFF]
    return [*fields, step]


def _unpack(_: Expr, *fields: Expr) -> Group:
    *packed, pair, step = fields
    # At the top of a word, a byte has its sign, and is 2^24 times too large.
    return Group(codes.unpack(packed), [step * 2.0**-24 * to_float(top) for top in (pair << 24, pair >> 8 << 24)])


FORMAT = BlockFormat(
    name="q6_k",
    bits=6,
    groups=8,
    zero=32,
    stored=[*[WORD] * (32 + 16 + 4), HALF],
    own=[*[WORD] * 6, SHORT],
    shared=[HALF],
    arrange=_arrange,
    unpack=_unpack,
)
