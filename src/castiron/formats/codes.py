"""Codes of four to six bits, between whole bytes and packed words. A group's 32 codes are eight words of bytes."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from castiron.ir.formula import Expr

EACH_BYTE = 0x01010101
NIBBLES = 0xF * EACH_BYTE


def join_bytes(codes: Sequence[Expr]) -> list[Expr]:
    """Put each four codes into one word."""
    quads = zip(*(codes[start::4] for start in range(4)), strict=True)
    return [a & 0xFF | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24 for a, b, c, d in quads]


def bits_of_bytes(words: Sequence[Expr], first: int, count: int) -> list[Expr]:
    return [word >> first & ((1 << count) - 1) * EACH_BYTE for word in words]


def stored_nibbles(words: Sequence[Expr]) -> list[Expr]:
    """In a file, the low nibbles of a run of bytes are its first codes, and the high ones the rest."""
    return bits_of_bytes(words, 0, 4) + bits_of_bytes(words, 4, 4)


def with_high_bits(lows: Sequence[Expr], highs: Sequence[Expr]) -> list[Expr]:
    return [low | high << 4 for low, high in zip(lows, highs, strict=True)]


def spread(bits: Expr) -> list[Expr]:
    """A byte for each bit of a word."""
    return [(bits >> first & 0xF) * 0x204081 & EACH_BYTE for first in range(0, 32, 4)]


def pack(words: Sequence[Expr], bits: int) -> list[Expr]:
    """Four words of nibbles, then one for each further bit. No code leaves its byte, so a shift brings four back."""
    extra, lows = bits - 4, bits_of_bytes(words, 0, 4)
    highs = [high << index * extra % 8 for index, high in enumerate(bits_of_bytes(words, 4, extra))]
    planes = [reduce(or_, highs[8 * plane // extra : 8 * (plane + 1) // extra]) for plane in range(extra)]
    return with_high_bits(lows[::2], lows[1::2]) + planes


def unpack(packed: Sequence[Expr]) -> list[Expr]:
    extra, words = len(packed) - 4, [packed[index // 2] >> index % 2 * 4 & NIBBLES for index in range(8)]
    for index in range(8 if extra else 0):
        plane, place = divmod(index * extra, 8)
        moved = packed[4 + plane] >> place - 4 if place > 4 else packed[4 + plane] << 4 - place
        words[index] |= moved & ((1 << extra) - 1 << 4) * EACH_BYTE
    return words
