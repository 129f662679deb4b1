"""The functions that a caller's epilogue can use, with PyTorch's and NumPy's arguments. Truth is 1 or 0."""

import math
import operator
from collections.abc import Callable
from typing import Any

from castiron.ir import functions
from castiron.ir.formula import Expr, cos, erf, exp, log, maximum, sigmoid, sin, sqrt, where


def _less(a: Any, b: Any) -> Expr:
    return where(a < b, 1.0, 0.0)


def _unequal(a: Any, b: Any) -> Expr:
    return _less(a, b) + _less(b, a)


def _minimum(a: Any, b: Any) -> Expr:
    return -maximum(-a, -b)


def _clamp(x: Expr, min: Any = None, max: Any = None, a_min: Any = None, a_max: Any = None) -> Expr:
    for low in (each for each in (min, a_min) if each is not None):
        x = maximum(x, low)
    for high in (each for each in (max, a_max) if each is not None):
        x = _minimum(x, high)
    return x


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(base, Expr):
        return exp(exponent * math.log(base))
    if isinstance(exponent, Expr) or exponent * 2 != int(exponent * 2):
        return exp(exponent * log(base))
    if exponent < 0:
        return 1.0 / _power(base, -exponent)
    if exponent <= 1:
        return {0: _less(base, base) + 1.0, 0.5: sqrt(base), 1: base}[exponent]
    if exponent % 2:
        return _power(base, exponent - exponent % 2) * _power(base, exponent % 2) if exponent > 2 else base * sqrt(base)
    half = _power(base, exponent / 2)
    return half * half


def _near_zero(x: Expr, series: Callable[[Expr], Expr], otherwise: Expr) -> Expr:
    near = abs(x) < 0.03
    return where(near, series(where(near, x, 0.0)), otherwise)


def _expm1(x: Expr) -> Expr:
    return _near_zero(x, lambda x: x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24)))), exp(x) - 1.0)


def _log1p(x: Expr) -> Expr:
    return _near_zero(x, lambda x: x * (1.0 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5))))), log(1.0 + x))


def _softplus(x: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    linear = x * beta > threshold
    return where(linear, x, _log1p(exp(where(linear, 0.0, x * beta))) * (1 / beta))


def _elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x > 0.0, x, alpha * _expm1(where(x > 0.0, 0.0, x)))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "cos": cos,
    "erf": erf,
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "sin": sin,
    "sqrt": sqrt,
    **{each.__name__: each for each in (functions.gelu_tanh, functions.relu, functions.silu, functions.tanh)},
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "le": lambda a, b: 1.0 - _less(b, a),
    "ge": lambda a, b: 1.0 - _less(a, b),
    "ne": _unequal,
    "eq": lambda a, b: 1.0 - _unequal(a, b),
    "logical_not": lambda x: 1.0 - _unequal(x, 0.0),
    "where": lambda condition, a, b: where(abs(condition) > 0.0, a, b),
    "maximum": lambda a, b: maximum(a, b),
    "minimum": _minimum,
    "clamp": _clamp,
    "sign": lambda x: _less(0.0, x) - _less(x, 0.0),
    "pow": _power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / sqrt(x),
    "expm1": _expm1,
    "log1p": _log1p,
    "softplus": _softplus,
    "elu": _elu,
    "gelu": lambda x, approximate="none": functions.gelu_tanh(x) if approximate == "tanh" else functions.gelu(x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0.0, x, x * negative_slope),
    "mish": lambda x: x * functions.tanh(_softplus(x)),
    "float": lambda x: x,
    "zeros_like": lambda x: _less(x, x),
    "ones_like": lambda x: _less(x, x) + 1.0,
}

ALIASES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "power": "pow",
    "less": "lt",
    "greater": "gt",
    "less_equal": "le",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
    "absolute": "abs",
    "clip": "clamp",
    "expit": "sigmoid",
    "special_erf": "erf",
    "special_expit": "sigmoid",
}
