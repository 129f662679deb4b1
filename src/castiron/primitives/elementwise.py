"""Formulas applied to every element, and sums of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.derivative import derivative
from castiron.ir.dims import Shape, fixed
from castiron.ir.dtypes import F32, FLOATS, Array
from castiron.ir.formula import NUMPY, Formula, trace
from castiron.ir.functions import add, rotate, rotate_back
from castiron.ir.graph import Backward, Pattern, Primitive, Result, Specs, require

SCALAR: Shape = (1,)


def _repeats_in(vector: Shape, shape: Shape) -> bool:
    return vector in (shape[1:], SCALAR) or (len(vector) == 1 < len(shape) and fixed(shape[1]) % fixed(vector[0]) == 0)


def _common_shape(formula: Formula, inputs: Specs) -> Shape:
    shape = max((each.shape for each in inputs), key=lambda shape: (len(shape), shape != SCALAR))
    fits = all((each.shape == shape or _repeats_in(each.shape, shape)) and each.dtype in FLOATS for each in inputs)
    require(fits and len(shape) <= 2 and len(inputs) == formula.arity, f"{formula.name} cannot take", *inputs)
    return shape


def _evaluate(formula: Formula, inputs: Sequence[Array]) -> list[Array]:
    width = max(each.shape[-1] for each in inputs)
    inputs = [np.tile(each, width // len(each)) if each.ndim == 1 else each for each in inputs]
    shape = np.broadcast_shapes(*(each.shape for each in inputs))
    with np.errstate(over="ignore"):
        return [np.broadcast_to(np.float32(each), shape) for each in formula.evaluate(NUMPY, *inputs)]


@dataclass(frozen=True)
class Map(Primitive):
    """Inputs are [rows, columns]; or a vector, which repeats along every row: [columns], [head_dim] or [1]."""

    formula: Formula
    in_place: bool = False  # Then the results overwrite the first inputs.
    pattern = Pattern.ELEMENTWISE

    @property
    def name(self) -> str:
        return self.formula.name

    @property
    def updates(self) -> tuple[int, ...]:
        return tuple(range(len(self.formula.results))) if self.in_place else ()

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        return [Result(_common_shape(self.formula, inputs), F32)] * len(self.formula.results)

    def compute(self, *inputs: Array) -> list[Array]:
        return _evaluate(self.formula, inputs)

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        for index, buffer in enumerate(inputs):
            if back.wants(buffer):
                formula, used = derivative(self.formula, index)
                operands = [(*inputs, incoming)[each] for each in used]
                if buffer.shape != incoming.shape:
                    back.update(buffer, AddRows(formula), *operands)
                else:
                    back.add(buffer, back.apply(Map(formula), *operands)[0] if formula.steps else incoming)


ADD = Map(trace(add, 2))


@dataclass(frozen=True)
class AddRows(Primitive):
    """Inputs: totals, which repeat along a row, then those of a formula, as for `Map`. Adds its results to them."""

    formula: Formula
    updates = (0,)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        totals, *operands = inputs
        require(_repeats_in(totals.shape, _common_shape(self.formula, operands)), "each column needs a total", *inputs)
        return [Result(totals.shape, F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        totals, *operands = inputs
        return [totals + _evaluate(self.formula, operands)[0].reshape(-1, len(totals)).sum(0)]

    def rounded_inputs(self, *inputs: BufferSpec) -> Sequence[int]:
        """A bias's gradient does not keep a buffer wide that products round anyway."""
        return () if self.formula.steps else (1,)


@dataclass(frozen=True)
class AddSquares(Primitive):
    """Inputs: a total [1], and a vector or matrix whose squares are added to it."""

    updates = (0,)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        total, values = inputs
        require(total.shape == SCALAR and len(values.shape) <= 2, "squares add up to one number", *inputs)
        return [Result(SCALAR, F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        total, values = inputs
        with np.errstate(over="ignore"):
            return [total + np.square(values).sum()]


@dataclass(frozen=True)
class Rope(Primitive):
    """Rotates value i of each head with value i + head_dim / 2.

    Inputs: x [rows, heads * head_dim]; turns [rows, head_dim], the cosines and then the sines.
    """

    head_dim: int
    inverse: bool = False
    pattern = Pattern.HEADWISE
    exact_inputs = (1,)

    @property
    def formula(self) -> Formula:
        return trace(rotate_back if self.inverse else rotate, 4)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        x, turns = inputs
        whole_heads = self.head_dim % 2 == 0 and fixed(x.shape[1]) % self.head_dim == 0
        require(whole_heads and turns.shape == (x.shape[0], self.head_dim), "rope needs a turn for each pair", *inputs)
        return [Result(x.shape, F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        x, turns = inputs
        halves = np.split(x.reshape(len(x), x.shape[1] // self.head_dim, self.head_dim), 2, -1)
        rotated = self.formula.evaluate(NUMPY, *halves, *np.split(turns[:, None], 2, -1))
        return [np.concatenate(rotated, -1).reshape(x.shape)]

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        x, turns = inputs
        back.add(x, *back.apply(Rope(self.head_dim, not self.inverse), incoming, turns))
