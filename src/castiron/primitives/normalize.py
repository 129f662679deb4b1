"""Row normalisation. The gain and the bias that follow it are ordinary element-wise nodes."""

from dataclasses import dataclass

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dtypes import F32, Array
from castiron.ir.graph import Pattern, Primitive, Result, require


@dataclass(frozen=True)
class Normalize(Primitive):
    """x / sqrt(mean(x^2) + epsilon) over each row: RMSNorm, or LayerNorm if the row is `centered` first."""

    epsilon: float
    centered: bool
    pattern = Pattern.ROW

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        (x,) = inputs
        require(len(x.shape) == 2 and x.dtype == F32, "normalize takes f32 rows", x)
        return [Result(x.shape, F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        (x,) = inputs
        if self.centered:
            x = x - x.mean(-1, keepdims=True)
        return [x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon)]
