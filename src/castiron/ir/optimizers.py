"""Update rules, as PyTorch defines them. Each takes the weight, its state, its gradient and some scalars."""

import functools
from collections.abc import Callable

from castiron.ir.formula import Expr, maximum, sqrt, where

Rule = Callable[..., tuple[Expr, ...]]


def _flush(x: Expr) -> Expr:
    """State that decays for long would end as subnormals, which some CPUs are very slow with."""
    return where(abs(x) < 1e-35, 0.0, x)


@functools.cache
def adamw(beta1: float, beta2: float, epsilon: float, decay: float) -> Rule:
    def adamw(
        weight: Expr, mean: Expr, square: Expr, gradient: Expr, clip: Expr, lr: Expr, unbias1: Expr, unbias2: Expr
    ) -> tuple[Expr, ...]:
        """`unbias1` and `unbias2` are 1 / (1 - beta^step)."""
        gradient = gradient * clip
        mean = mean + (1 - beta1) * (gradient - mean)
        square = beta2 * square + (1 - beta2) * (gradient * gradient)
        change = lr * unbias1 * mean / (sqrt(square * unbias2) + epsilon)
        return weight * (1.0 - lr * decay) - change, _flush(mean), _flush(square)

    return adamw


@functools.cache
def sgd(momentum: float, decay: float) -> Rule:
    def sgd(weight: Expr, gradient: Expr, clip: Expr, lr: Expr) -> tuple[Expr, ...]:
        return (weight - lr * (gradient * clip + decay * weight),)

    def sgd_with_momentum(weight: Expr, velocity: Expr, gradient: Expr, clip: Expr, lr: Expr) -> tuple[Expr, ...]:
        velocity = momentum * velocity + (gradient * clip + decay * weight)
        return weight - lr * velocity, _flush(velocity)

    return sgd_with_momentum if momentum else sgd


@functools.cache
def clipping(limit: float | None) -> Rule:
    def clip(squares: Expr) -> tuple[Expr, ...]:
        """The gradient's norm, and the factor that brings it within the limit."""
        norm = sqrt(squares)
        return norm, 1.0 + 0.0 * norm if limit is None else limit / maximum(norm + 1e-6, limit)

    return clip


def count_step(steps: Expr) -> Expr:
    return steps + 1.0
