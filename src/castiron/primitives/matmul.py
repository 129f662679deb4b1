"""The matrix product."""

from dataclasses import dataclass

from castiron.ir.buffers import BufferSpec
from castiron.ir.dtypes import F32, Array
from castiron.ir.graph import Pattern, Primitive, Result, require


@dataclass(frozen=True)
class Matmul(Primitive):
    """x [rows, depth] times the transpose of weight [columns, depth].

    Sums are f32. A back end may round x to the weight's precision first, but if `precise`, not below 16 bits.
    """

    precise: bool = False
    pattern = Pattern.PRODUCT

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        x, weight = inputs
        require(len(x.shape) == 2 and x.shape[1:] == weight.shape[1:], "matmul needs equal depths", x, weight)
        return [Result((x.shape[0], weight.shape[0]), F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        x, weight = inputs
        return [x @ weight.T]

    def flops(self, *inputs: tuple[int, ...]) -> int:
        (rows, depth), (columns, _) = inputs
        return 2 * rows * depth * columns
