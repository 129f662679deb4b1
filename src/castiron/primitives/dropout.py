"""Dropout in training. A mask depends on the seed, the step, the site and the sample's index in the step.

Three inputs say where tokens stand: `positions` [tokens] within their samples; `samples` [tokens], each one's
index in the whole step; and `key` [3], the seed's low and high words and the step.
"""

from dataclasses import dataclass, field

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import fixed
from castiron.ir.dtypes import F32, I32, Array
from castiron.ir.formula import NUMPY, Formula, trace
from castiron.ir.graph import Backward, Pattern, Primitive, Result, Specs, require
from castiron.ir.philox import keep_bits, keep_scale

SAMPLE_BITS, SITE_BITS = 20, 12  # Of the offset's low word. Its high word is the step.


@dataclass(frozen=True)
class Draw:
    """One place in a model where dropout happens."""

    threshold: int
    site: int = field(compare=False, repr=False)  # Left out, so that all layers share one kernel.

    @property
    def formula(self) -> Formula:
        return trace(keep_bits(self.threshold), 6)

    @property
    def scale(self) -> float:
        return keep_scale(self.threshold)

    def words(self, rows: Array, columns: int, samples: Array, key: Array) -> Array:
        """The keep bits of these rows: [..., ceil(columns / 32)]."""
        seed_low, seed_high, step = key.view(np.uint32)[:, None]
        words, offsets = (
            np.arange(-(-columns // 32), dtype=np.uint32),
            (self.site << SAMPLE_BITS | samples.astype(np.uint32)),
        )
        arguments = np.broadcast_arrays(words, rows.astype(np.uint32)[..., None], offsets[..., None])
        bits: Array = self.formula.evaluate(NUMPY, *arguments, step, seed_low, seed_high)[0]
        return bits.view(np.int32)


def unpack_bits(words: Array, columns: int) -> Array:
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, columns, "little").astype(bool)


@dataclass(frozen=True)
class DropoutMask(Primitive):
    """Inputs: positions, samples and key. Gives the keep bits as [ceil(columns / 32), tokens]."""

    draw: Draw
    columns: int

    @property
    def site(self) -> int:
        return self.draw.site

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        positions, samples, key = inputs
        require(positions.shape == samples.shape and key.shape == (3,), "each token needs a place", *inputs)
        return [Result((-(-self.columns // 32), *positions.shape), I32)]

    def compute(self, *inputs: Array) -> list[Array]:
        positions, samples, key = inputs
        return [self.draw.words(positions, self.columns, samples, key).T]


@dataclass(frozen=True)
class Dropout(Primitive):
    """Inputs: x [tokens, columns] and its mask."""

    scale: float
    pattern = Pattern.ELEMENTWISE

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        x, mask = inputs
        require(mask.shape == (-(-fixed(x.shape[1]) // 32), x.shape[0]), "each element needs a bit", x, mask)
        return [Result(x.shape, F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        x, mask = inputs
        return [np.where(unpack_bits(mask.T, x.shape[1]), x * self.scale, 0)]

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        x, mask = inputs
        back.add(x, *back.apply(self, incoming, mask))
