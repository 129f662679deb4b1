"""Row normalisation. The gain and the bias that follow it are ordinary element-wise nodes."""

from dataclasses import dataclass

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import fixed
from castiron.ir.dtypes import F32, Array
from castiron.ir.graph import Backward, Pattern, Primitive, Result, Specs, require


@dataclass(frozen=True)
class Normalize(Primitive):
    """x / sqrt(mean(x^2) + epsilon) over each row: RMSNorm, or LayerNorm if the row is `centered` first.

    With `head_dim`, each head of a row is taken by itself.
    """

    epsilon: float
    centered: bool
    head_dim: int = 0
    pattern = Pattern.ROW
    exact_inputs = (0,)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        (x,) = inputs
        require(len(x.shape) == 2 and x.dtype == F32, "normalize takes f32 rows", x)
        require(not self.head_dim or fixed(x.shape[1]) % self.head_dim == 0, "a row must be whole heads", x)
        return [Result(x.shape, F32)]

    def runs(self, x: Array) -> Array:
        return x.reshape(-1, self.head_dim or x.shape[1])

    def center(self, x: Array) -> Array:
        return x - x.mean(-1, keepdims=True) if self.centered else x

    def deviation(self, x: Array) -> Array:
        deviation: Array = np.sqrt(np.square(self.center(x)).mean(-1, keepdims=True) + self.epsilon)
        return deviation

    def compute(self, *inputs: Array) -> list[Array]:
        x = self.runs(*inputs)
        return [(self.center(x) / self.deviation(x)).reshape(inputs[0].shape)]

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        back.add(inputs[0], *back.apply(NormalizeGradient(self), inputs[0], incoming))


@dataclass(frozen=True)
class NormalizeGradient(Primitive):
    """Inputs: x, and g, the gradient of its normalised form y. Gives (center(g) - y mean(g y)) / deviation(x)."""

    forward: Normalize
    pattern = Pattern.ROW
    exact_inputs = (0, 1)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        x, incoming = inputs
        require(x.shape == incoming.shape, "a gradient has its buffer's shape", x, incoming)
        return self.forward.infer(x)

    def compute(self, *inputs: Array) -> list[Array]:
        x, incoming = map(self.forward.runs, inputs)
        (y,) = self.forward.compute(x)
        along = (incoming * y).mean(-1, keepdims=True)
        return [((self.forward.center(incoming) - y * along) / self.forward.deviation(x)).reshape(inputs[0].shape)]
