"""Element-wise maths, written once as a Python function and traced into a `Formula` that every back end can run.

Values are f32 floats, 32-bit words or truth values. A Python number takes the type of the value that it meets.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Step = tuple[Any, ...]  # (operation, *indices of earlier values), or ("constant", number).
Operations = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Formula:
    """A straight-line program. Its values are numbered: first the arguments, then one for each step."""

    name: str
    arity: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def evaluate(self, operations: Operations, *arguments: Any) -> list[Any]:
        values = list(arguments)
        for operation, *operands in self.steps:
            constant = operation == "constant"
            values.append(operands[0] if constant else operations[operation](*(values[i] for i in operands)))
        return [values[i] for i in self.results]


@dataclass
class _Tape:
    arity: int
    steps: list[Step] = field(default_factory=list)

    def record(self, *step: Any) -> Expr:
        self.steps.append(step)
        return Expr(self, self.arity + len(self.steps) - 1)


def _apply(operation: str, *operands: Term) -> Expr:
    tape = next(each.tape for each in operands if isinstance(each, Expr))
    traced = [each if isinstance(each, Expr) else tape.record("constant", each) for each in operands]
    return tape.record(operation, *(each.index for each in traced))


def _operator(name: str) -> tuple[Callable[[Expr, Term], Expr], Callable[[Expr, Term], Expr]]:
    return (lambda self, other: _apply(name, self, other)), (lambda self, other: _apply(name, other, self))


@dataclass(frozen=True, eq=False)
class Expr:
    """A value while a formula is traced."""

    tape: _Tape
    index: int

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("truediv")
    __and__, __rand__ = _operator("and_")
    __or__, __ror__ = _operator("or_")
    __xor__, __rxor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("lshift")
    __rshift__, __rrshift__ = _operator("rshift")
    __lt__, __gt__ = _operator("lt")

    def __neg__(self) -> Expr:
        return _apply("neg", self)

    def __abs__(self) -> Expr:
        return _apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth yet: use `where`")


Term = Expr | float


def _function(name: str) -> Callable[..., Expr]:
    return functools.partial(_apply, name)


exp, erf, sqrt, sigmoid, maximum, where = map(_function, ("exp", "erf", "sqrt", "sigmoid", "maximum", "where"))
log, sin, cos = map(_function, ("log", "sin", "cos"))
to_word = _function("to_word")  # Truncates a float to a signed integer.
to_float = _function("to_float")  # Of a word taken as signed.
bits_of, from_bits = _function("bits_of"), _function("from_bits")  # A float as a word, and back.
high_product = _function("high_product")  # The upper half of two words' unsigned product.
look_up = _function("look_up")  # Each byte of a word picks one of sixteen constant bytes.


def trace_anew(function: Callable[..., Term | Sequence[Term]], arity: int) -> Formula:
    tape = _Tape(arity)
    returned = function(*(Expr(tape, index) for index in range(arity)))
    terms = returned if isinstance(returned, Sequence) else [returned]
    results = [each if isinstance(each, Expr) else tape.record("constant", each) for each in terms]
    return Formula(function.__name__, arity, tuple(tape.steps), tuple(each.index for each in results))


trace = functools.cache(trace_anew)  # For functions that are pure.


def prune(formula: Formula) -> tuple[Formula, list[int]]:
    """Drop the steps and the arguments that no result needs. Also gives the arguments that are left."""
    needed = set(formula.results)
    steps = dict(enumerate(formula.steps, formula.arity))
    for index, (operation, *operands) in reversed(steps.items()):
        if index in needed and operation != "constant":
            needed.update(operands)
    new = {old: index for index, old in enumerate(sorted(needed))}
    kept = [steps[old] for old in new if old in steps]
    renumbered = tuple(step if step[0] == "constant" else (step[0], *(new[i] for i in step[1:])) for step in kept)
    arguments = [old for old in new if old not in steps]
    return Formula(formula.name, len(arguments), renumbered, tuple(new[i] for i in formula.results)), arguments


def replay(step: Step, values: Sequence[Term]) -> Term:
    """Trace one step of another formula, whose earlier values are `values`."""
    operation, *operands = step
    result: Term = operands[0] if operation == "constant" else _apply(operation, *(values[i] for i in operands))
    return result


# What Python's own operators mean for any back end's values.
OPERATORS: Operations = {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "and_", "or_", "xor", "lshift", "rshift", "lt", "neg", "abs")
}

# The definition of every operation. Words are uint32 arrays.
NUMPY: Operations = {
    **OPERATORS,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf, otypes=[np.float32]),
    "sqrt": np.sqrt,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "maximum": np.maximum,
    "where": np.where,
    "to_word": lambda x: x.astype(np.int32).view(np.uint32),
    "to_float": lambda word: word.view(np.int32).astype(np.float32),
    "bits_of": lambda x: x.view(np.uint32),
    "from_bits": lambda word: word.view(np.float32),
    "look_up": lambda word, table: np.frombuffer(table, np.uint8)[word.view(np.uint8)].view(np.uint32),
    "high_product": lambda a, b: (np.uint64(a) * np.uint64(b) >> 32).astype(np.uint32),
}
