"""Row look-up, and its reverse."""

from dataclasses import dataclass

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dtypes import F32, I32, Array
from castiron.ir.graph import Backward, Primitive, Result, Specs, require


@dataclass(frozen=True)
class Gather(Primitive):
    """Rows `indices` [count] of table [rows, columns], as f32. The host vouches for the indices."""

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        table, indices = inputs
        fits = len(table.shape) == 2 and len(indices.shape) == 1 and indices.dtype == I32
        require(fits, "gather takes a table and a list of rows", table, indices)
        return [Result((indices.shape[0], table.shape[1]), F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        table, indices = inputs
        return [table[indices]]

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        table, indices = inputs
        back.update(table, AddAt(), indices, incoming)


@dataclass(frozen=True)
class AddAt(Primitive):
    """Inputs: table, indices, and rows [count, columns] to add there, in order."""

    updates = (0,)
    exact_inputs = (0,)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        table, indices, rows = inputs
        require(Gather().infer(table, indices)[0].shape == rows.shape, "each index needs a row", *inputs)
        return [Result(table.shape, F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        table, indices, rows = inputs
        np.add.at(table, indices, rows)
        return [table]
