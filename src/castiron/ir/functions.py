"""The element-wise functions that models are built from."""

import functools
import math
from collections.abc import Callable

from castiron.ir.formula import Expr, erf, maximum, sigmoid, to_float, to_word, where

Activation = Callable[[Expr], Expr]


def add(a: Expr, b: Expr) -> Expr:
    return a + b


def multiply(a: Expr, b: Expr) -> Expr:
    return a * b


def multiply_above_one(x: Expr, excess: Expr) -> Expr:
    return x * (1.0 + excess)


def same(x: Expr) -> Expr:
    return x


def zero(x: Expr) -> float:
    return 0.0


@functools.cache
def times(factor: float) -> Activation:
    def scale(x: Expr) -> Expr:
        return x * factor

    return scale


def relu(x: Expr) -> Expr:
    return maximum(0.0, x)


def tanh(x: Expr) -> Expr:
    """Near 0 the difference would cancel, and the series takes over."""
    near = abs(x) < 0.125
    small = where(near, x, 0.0)
    square = small * small
    series = small * (1.0 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return where(near, series, 2.0 * sigmoid(2.0 * x) - 1.0)


def silu(x: Expr) -> Expr:
    return x * sigmoid(x)


def gelu(x: Expr) -> Expr:
    return 0.5 * x * (1.0 + erf(x * math.sqrt(0.5)))


def gelu_tanh(x: Expr) -> Expr:
    """x (1 + tanh(u)) / 2 with u = sqrt(2 / pi) (x + 0.044715 x^3), which is x sigmoid(2 u)."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (slope + slope * 0.044715 * (x * x)))


@functools.cache
def gated(activation: Activation) -> Callable[[Expr, Expr], Expr]:
    def gate(gate: Expr, up: Expr) -> Expr:
        return activation(gate) * up

    gate.__name__ = f"{activation.__name__}_gate"
    return gate


def rotate(first: Expr, second: Expr, cos: Expr, sin: Expr) -> tuple[Expr, Expr]:
    """RoPE on one pair of a head's values."""
    return first * cos - second * sin, second * cos + first * sin


def rotate_back(first: Expr, second: Expr, cos: Expr, sin: Expr) -> tuple[Expr, Expr]:
    return rotate(first, second, cos, -sin)


def penalize(logit: Expr, history: Expr, repetition: Expr, presence: Expr, frequency: Expr) -> Expr:
    """`history` is the number of times that the token was generated, plus a half if the prompt holds it."""
    seen = where(logit < 0.0, logit * repetition, logit / repetition)
    count = to_float(to_word(history))
    return where(history > 0.0, seen, logit) - where(count > 0.0, presence + frequency * count, 0.0)
