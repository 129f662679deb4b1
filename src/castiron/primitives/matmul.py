"""The matrix product, and the packing of its right operand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from castiron import formats
from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import fixed
from castiron.ir.dtypes import BF16, F32, Array, DType
from castiron.ir.graph import Backward, Pattern, Primitive, Result, Specs, require

Sized = tuple[Any, ...]  # A shape, symbolic or not.
_DEEPEST_RIDER = 256


@dataclass(frozen=True)
class Matmul(Primitive):
    """left [rows, depth] times the transpose of right [columns, depth]. Either may be given transposed.

    Sums are f32. A back end may round left to right's precision first, but if `precise`, not below 16 bits.
    `low_rank` marks the two halves of an adapter, which cost little beside the product that they add to.
    """

    precise: bool = False
    low_rank: bool = False
    left_transposed: bool = False
    right_transposed: bool = False
    pattern = Pattern.PRODUCT

    @property
    def takes_prologue(self) -> bool:
        return not self.left_transposed

    def rides_along(self, *inputs: BufferSpec) -> bool:
        if not self.low_rank:
            return False
        columns, depth = map(fixed, inputs[1].shape)
        return depth < min(columns, _DEEPEST_RIDER)

    def _oriented(self, left: Sized, right: Sized) -> tuple[Sized, Sized]:
        return left[:: -1 if self.left_transposed else 1], right[:: -1 if self.right_transposed else 1]

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        left, right = self._oriented(*(each.shape for each in inputs))
        require(len(left) == 2 and left[1:] == right[1:], "matmul needs equal depths", *inputs)
        return [Result((left[0], right[0]), F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        left, right = inputs
        return [(left.T if self.left_transposed else left) @ (right if self.right_transposed else right.T)]

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        left, right = inputs
        require(not self.left_transposed and not self.right_transposed, "only a plain product has a gradient", *inputs)
        if back.wants(right):
            back.add(right, *back.apply(Matmul(left_transposed=True, right_transposed=True), incoming, left))
        if back.wants(left):
            back.add(left, *back.apply(Matmul(low_rank=self.low_rank, right_transposed=True), incoming, right))

    def rounded_inputs(self, *inputs: BufferSpec) -> Sequence[int]:
        return [0] if inputs[1].dtype == BF16 else []

    def flops(self, *inputs: tuple[int, ...]) -> int:
        (rows, depth), (columns, _) = self._oriented(*inputs)
        return int(2 * rows * depth * columns)


@dataclass(frozen=True)
class Pack(Primitive):
    """A matrix, or its transpose, as the right operand of products: in `dtype` and the back end's layout."""

    dtype: DType
    transposed: bool

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        (matrix,) = inputs
        require(len(matrix.shape) == 2, "pack takes a matrix", matrix)
        return [Result(matrix.shape[:: -1 if self.transposed else 1], self.dtype)]

    def compute(self, *inputs: Array) -> list[Array]:
        (matrix,) = inputs
        return [formats.rounded(matrix.T if self.transposed else matrix, self.dtype)]

    def rounded_inputs(self, *inputs: BufferSpec) -> Sequence[int]:
        return [0] if self.dtype == BF16 else []
