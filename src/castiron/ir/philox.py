"""Philox4x32-10 (Salmon et al., 2011): random words as a pure function of a counter and a key."""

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
