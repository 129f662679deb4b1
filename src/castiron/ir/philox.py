"""Philox4x32-10 (Salmon et al., 2011): random words as a pure function of a counter and a key."""

import functools
import operator
from collections.abc import Callable

from castiron.ir.formula import Expr, high_product, to_float

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(c0: Expr, c1: Expr, c2: Expr, c3: Expr, k0: Expr, k1: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    m0, m1 = _MULTIPLIERS
    for _ in range(10):
        c0, c1, c2, c3 = high_product(c2, m1) ^ c1 ^ k0, c2 * m1, high_product(c0, m0) ^ c3 ^ k1, c0 * m0
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0, c1, c2, c3


def uniform(position: Expr, seed_low: Expr, seed_high: Expr) -> Expr:
    """The number in [0, 1) that picks the token after `position`."""
    zero = position & 0
    return to_float(philox(position, zero, zero, zero, seed_low, seed_high)[0] >> 8) * 2.0**-24


KEEP_ALL = 1 << 16


def keep_threshold(rate: float) -> int:
    """Dropout keeps an element whose 16-bit value is below this."""
    return round((1 - rate) * KEEP_ALL)


def keep_scale(threshold: int) -> float:
    """The inverse of the probability that is realised, not of the one that was asked for, so there is no bias."""
    return KEEP_ALL / threshold if threshold else 0.0


def random_words(word: Expr, row: Expr, *offset_and_seed: Expr) -> list[Expr]:
    """The sixteen words behind columns 32 `word` and on. Resumed runs depend on this mapping: never change it."""
    return [each for call in range(4) for each in philox(word * 4 + call, row, *offset_and_seed)]


def random_value(bit: Expr, *words: Expr) -> Expr:
    """Bit j of an element's value is the complement of its bit in word j."""
    return functools.reduce(operator.or_, ((word >> bit & 1) << j for j, word in enumerate(words))) ^ 0xFFFF


@functools.cache
def keep_bits(threshold: int) -> Callable[..., Expr]:
    """A word of the dropout mask. Folding the random words from the lowest up compares 32 values at once."""

    def keep(word: Expr, *counter_and_key: Expr) -> Expr:
        below = word & 0
        for bit, random in enumerate(random_words(word, *counter_and_key)):
            below = below | random if threshold >> bit & 1 else below & random
        return below | 0xFFFFFFFF if threshold == KEEP_ALL else below

    return keep
