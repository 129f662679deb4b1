"""Dropout. A mask is a function of a seed, an offset, a row and a column.

A primitive's last inputs are its key. A caller's is `seed` and `offset`, of 64 bits each, and rows count from 0.
In training it is `positions` [tokens], which are the rows; `samples` [tokens], each one's index in the whole step;
and `key` [3], the seed's low and high words and the step.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Extent, Shape, Sizes, concrete, fixed, substitute
from castiron.ir.dtypes import F32, I32, I64, U8, U16, Array
from castiron.ir.formula import NUMPY, Formula, trace
from castiron.ir.graph import Backward, Pattern, Primitive, Result, Specs, require
from castiron.ir.philox import keep_bits, keep_scale, random_value, random_words

SAMPLE_BITS, SITE_BITS = 20, 12  # Of the offset's low word in training. Its high word is the step.

Key = list[Array]  # The offset's low and high words, then the seed's.


@dataclass(frozen=True)
class Draw:
    """One place where dropout happens. With a caller's key, the site is added to the offset."""

    threshold: int
    site: int = field(default=0, compare=False, repr=False)  # Left out, so that all layers share one kernel.

    @property
    def formula(self) -> Formula:
        return trace(keep_bits(self.threshold), 6)

    @property
    def scale(self) -> float:
        return keep_scale(self.threshold)

    def training_key(self, samples: Array, key: Array) -> Key:
        seed_low, seed_high, step = key.view(np.uint32)[:, None]
        return [self.site << SAMPLE_BITS | samples.astype(np.uint32), step, seed_low, seed_high]

    def callers_key(self, seed: Array, offset: Array, *, later: int = 0) -> Key:
        numbers = offset.item() + self.site + later, seed.item()
        return [np.array([each >> shift & 0xFFFFFFFF], np.uint32) for each in numbers for shift in (0, 32)]

    def kept(self, rows: Array, columns: int, key: Key) -> Array:
        """[*rows.shape, columns]"""
        return _unpack(_by_word(self.formula, rows, columns, key)[0], columns)


def _by_word(formula: Formula, rows: Array, columns: int, key: Key) -> list[Array]:
    words, per_row = np.arange(-(-columns // 32), dtype=np.uint32), (rows.astype(np.uint32), *key)
    return formula.evaluate(NUMPY, *np.broadcast_arrays(words, *(each[..., None] for each in per_row)))


def _unpack(words: Array, columns: int) -> Array:
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, columns, "little").astype(bool)


@dataclass(frozen=True)
class Drawing(Primitive):
    draw: Draw

    @property
    def site(self) -> int:
        return self.draw.site

    @property
    def formula(self) -> Formula:
        """Of a word's place and key."""
        return self.draw.formula


@dataclass(frozen=True)
class DropoutMask(Drawing):
    """Inputs: a key of either kind. Gives the keep bits as [ceil(columns / 32), rows], for `Dropout`."""

    columns: int
    rows: Extent | None = None  # With a caller's key.

    def at(self, sizes: Sizes) -> Primitive:
        return replace(self, rows=self.rows and substitute(self.rows, sizes))

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        if self.rows is None:
            positions, samples, key = inputs
            require(positions.shape == samples.shape and key.shape == (3,), "each token needs a place", *inputs)
        return [Result((-(-self.columns // 32), self.rows or inputs[0].shape[0]), I32)]

    def compute(self, *inputs: Array) -> list[Array]:
        if self.rows is None:
            rows, key = inputs[0], self.draw.training_key(*inputs[1:])
        else:
            rows, key = np.arange(fixed(self.rows)), self.draw.callers_key(*inputs)
        return [_by_word(self.draw.formula, rows, self.columns, key)[0].view(np.int32).T]


@dataclass(frozen=True)
class Dropout(Primitive):
    """Inputs: x [rows, columns] and its mask."""

    scale: float
    pattern = Pattern.ELEMENTWISE

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        x, mask = inputs
        require(mask.shape == (-(-fixed(x.shape[1]) // 32), x.shape[0]), "each element needs a bit", x, mask)
        return [Result(x.shape, F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        x, mask = inputs
        return [np.where(_unpack(mask.T, x.shape[1]), x * self.scale, 0)]

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        x, mask = inputs
        back.add(x, *back.apply(self, incoming, mask))


@dataclass(frozen=True)
class DropAlone(Drawing):
    """Inputs: x [rows, columns], of any sizes, and a caller's key. It draws as it goes, and keeps no mask."""

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        x, seed, offset = inputs
        require(len(x.shape) == 2 and seed.dtype == offset.dtype == I64, "dropout takes a matrix and a key", *inputs)
        return [Result(x.shape, F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        x, *key = inputs
        kept = self.draw.kept(np.arange(len(x)), x.shape[1], self.draw.callers_key(*key))
        return [np.where(kept, x * self.draw.scale, 0)]

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        back.add(inputs[0], *back.apply(self, incoming, *inputs[1:]))


class MaskForm(StrEnum):
    BYTES = "bytes"
    BITS = "bits"  # Eight columns to a byte, lowest first, then zeros.
    VALUES = "values"  # The 16-bit values that are compared with the threshold.


@dataclass(frozen=True)
class ShowMask(Drawing):
    """A mask for a caller, of any sizes. Inputs: the number of its columns, and a caller's key."""

    form: MaskForm
    shape: Shape

    def at(self, sizes: Sizes) -> Primitive:
        return replace(self, shape=concrete(self.shape, sizes))

    @property
    def formula(self) -> Formula:
        return trace(random_words, 6) if self.form is MaskForm.VALUES else self.draw.formula

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        require([each.dtype for each in inputs] == [I64] * 3, "a mask takes three numbers", *inputs)
        return [Result(self.shape, U16 if self.form is MaskForm.VALUES else U8)]

    def compute(self, *inputs: Array) -> list[Array]:
        rows, columns, key = np.arange(fixed(self.shape[0])), inputs[0].item(), self.draw.callers_key(*inputs[1:])
        if self.form is MaskForm.VALUES:
            words = (each[..., None] for each in _by_word(self.formula, rows, columns, key))
            (values,) = trace(random_value, 17).evaluate(NUMPY, np.arange(32, dtype=np.uint32), *words)
            return [values.reshape(len(rows), -1)[:, :columns]]
        kept = self.draw.kept(rows, columns, key)
        return [np.packbits(kept, -1, "little") if self.form is MaskForm.BITS else kept]
