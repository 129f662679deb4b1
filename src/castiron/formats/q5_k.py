"""Q5_K: as Q4_K, with a fifth bit for each code. 5.5 bits a value."""

from dataclasses import replace

from castiron.formats import codes, q4_k
from castiron.formats.base import BYTE, HALF, WORD
from castiron.ir.formula import Expr


def _arrange(*items: Expr) -> list[Expr]:
    head, fifths, nibbles = items[:5], items[5:13], items[13:]
    groups = (codes.with_high_bits(q4_k.nibbles_of(nibbles, i), codes.bits_of_bytes(fifths, i, 1)) for i in range(8))
    return q4_k.arrange_groups(head, [codes.pack(words, 5) for words in groups])


FORMAT = replace(
    q4_k.FORMAT,
    name="q5_k",
    bits=5,
    stored=[HALF, HALF, *[WORD] * (3 + 8 + 32)],
    own=[*[WORD] * 5, BYTE],
    arrange=_arrange,
)
