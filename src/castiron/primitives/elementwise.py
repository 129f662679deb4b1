"""Formulas applied to every element."""

from dataclasses import dataclass

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import fixed
from castiron.ir.dtypes import F32, Array
from castiron.ir.formula import NUMPY, Formula, trace
from castiron.ir.functions import rotate
from castiron.ir.graph import Pattern, Primitive, Result, require


@dataclass(frozen=True)
class Map(Primitive):
    """The first input is [rows, columns]. The others are the same, or [columns] and shared by all rows."""

    formula: Formula
    pattern = Pattern.ELEMENTWISE

    @property
    def name(self) -> str:
        return self.formula.name

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        shape = inputs[0].shape
        fits = all(each.shape in (shape, shape[1:]) and each.dtype == F32 for each in inputs)
        require(fits and len(shape) == 2 and len(inputs) == self.formula.arity, f"{self.name} cannot take", *inputs)
        return [Result(shape, F32)] * len(self.formula.results)

    def compute(self, *inputs: Array) -> list[Array]:
        with np.errstate(over="ignore"):
            return self.formula.evaluate(NUMPY, *inputs)


@dataclass(frozen=True)
class Rope(Primitive):
    """Rotates value i of each head with value i + head_dim / 2.

    Inputs: x [rows, heads * head_dim]; turns [rows, head_dim], the cosines and then the sines.
    """

    head_dim: int
    pattern = Pattern.ELEMENTWISE
    formula = trace(rotate, 4)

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
