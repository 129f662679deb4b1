"""Row look-up."""

from dataclasses import dataclass

from castiron.ir.buffers import BufferSpec
from castiron.ir.dtypes import F32, I32, Array
from castiron.ir.graph import Primitive, Result, require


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
