"""Differentiates formulas, so that no activation's derivative is written by hand."""

import functools
import math
from collections.abc import Callable
from typing import Any

from castiron.ir.formula import Expr, Formula, Term, cos, exp, prune, replay, sin, trace_anew, where

# From an operation's incoming gradient, its result and its operands, each operand's gradient. Others give none.
_RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "truediv": lambda g, y, a, b: (g / b, -g * y / b),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (where(a < 0.0, -g, where(a > 0.0, g, 0.0)),),
    "exp": lambda g, y, a: (g * y,),
    "log": lambda g, y, a: (g / a,),
    "sin": lambda g, y, a: (g * cos(a),),
    "cos": lambda g, y, a: (-g * sin(a),),
    "erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * exp(-(a * a)),),
    "sqrt": lambda g, y, a: (0.5 * g / y,),
    "sigmoid": lambda g, y, a: (g * (y * (1.0 - y)),),
    "maximum": lambda g, y, a, b: (where(a < b, 0.0, g), where(a < b, g, 0.0)),
    "where": lambda g, y, test, a, b: (None, where(test, g, 0.0), where(test, 0.0, g)),
}


@functools.cache
def derivative(formula: Formula, argument: int) -> tuple[Formula, list[int]]:
    """A formula for one argument's gradient, and which of (the arguments, the result's gradient) it takes."""

    def backward(*inputs: Expr) -> Term:
        values: list[Term] = list(inputs[:-1])
        for step in formula.steps:
            values.append(replay(step, values))
        gradients = {formula.results[0]: inputs[-1]}
        for index, (operation, *operands) in reversed(list(enumerate(formula.steps, formula.arity))):
            if index in gradients and operation in _RULES:
                parts = _RULES[operation](gradients[index], values[index], *(values[i] for i in operands))
                for operand, part in zip(operands, parts, strict=True):
                    if part is not None:
                        gradients[operand] = gradients[operand] + part if operand in gradients else part
        return gradients.get(argument, inputs[-1] * 0.0)

    backward.__name__ = f"{formula.name}_gradient"
    return prune(trace_anew(backward, formula.arity + 1))
