"""What a block format must say of itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from castiron.ir.dtypes import Array, DType
from castiron.ir.formula import NUMPY, Expr, Formula, to_float, trace

GROUP = 32  # Kernels take this many values of a row at a time, whatever the size of a block.

# The items of a block. Formulas see a half as f32, and the others as words.
HALF, WORD, SHORT, BYTE = (np.dtype(kind) for kind in ("<f2", "<u4", "<u2", "u1"))
Kinds = Sequence[np.dtype[Any]]


class Field(NamedTuple):
    offset: int
    kind: np.dtype[Any]
    shared: bool = False  # By all the groups of a block.


class Group(NamedTuple):
    """A value is scale * (code - zero) + bias. These hold expressions, or any back end's values."""

    words: Sequence[Any]  # Of four unsigned codes, lowest first.
    scales: Sequence[Any]  # One for each equal run of the values.
    biases: Sequence[Any] = ()  # One, or none.

    @property
    def runs(self) -> list[range]:
        """The words of each scale."""
        size = len(self.words) // len(self.scales)
        return [range(first, first + size) for first in range(0, len(self.words), size)]

    def scale_of(self, word: int) -> Any:
        return self.scales[word * len(self.scales) // len(self.words)]


def _fields(kinds: Kinds, shared: bool = False) -> list[Field]:
    offsets = accumulate((kind.itemsize for kind in kinds), initial=0)
    return [Field(offset, kind, shared) for offset, kind in zip(offsets, kinds, strict=False)]


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockFormat:
    """A file holds a block as `stored`. An arena holds the same bits as fields that are quick to unpack: each
    group has its `own`, widest first, and all have the `shared` ones.

    `arrange` takes the stored items, and gives each group's own fields in turn and then the shared ones.
    `unpack` takes a group's index in its block, its own fields and the shared ones.
    `encode` takes a block's values, and gives the stored items. A format without it can only be read.
    """

    name: str
    bits: int  # Of the codes that `unpack` gives.
    groups: int = 1
    zero: int = 0
    stored: Kinds
    own: Kinds
    shared: Kinds = ()
    arrange: Callable[..., Sequence[Expr]]
    unpack: Callable[..., Group]
    encode: Callable[..., Sequence[Expr]] | None = None

    @cached_property
    def dtype(self) -> DType:
        """Its items' names tell it from formats of the same shape."""
        item = np.dtype([(f"{self.name}_{index}", kind) for index, kind in enumerate(self.stored)])
        return DType(self.name, item, self.groups * GROUP)

    @cached_property
    def items(self) -> list[Field]:
        return _fields(self.stored)

    @cached_property
    def fields(self) -> list[Field]:
        """Those that a group needs."""
        return _fields(self.own) + _fields(self.shared, shared=True)

    @cached_property
    def arranged(self) -> list[tuple[Field, int]]:
        """The field and the group of each result of `arrange`."""
        own = [(field, group) for group in range(self.groups) for field in self.fields if not field.shared]
        return own + [(field, 0) for field in self.fields if field.shared]

    @cached_property
    def group_bytes(self) -> int:
        return sum(kind.itemsize for kind in self.own)

    @cached_property
    def encoder(self) -> Formula:
        assert self.encode
        return trace(self.encode, self.dtype.block)

    @cached_property
    def arranger(self) -> Formula:
        return trace(self.arrange, len(self.stored))

    @cached_property
    def _unpacked(self) -> tuple[Formula, list[int]]:
        counts: list[int] = []

        def unpack(*operands: Expr) -> list[Expr]:
            parts = self.unpack(*operands)
            counts.extend(map(len, parts))
            return [each for part in parts for each in part]

        return trace(unpack, 1 + len(self.fields)), counts

    @property
    def unpacker(self) -> Formula:
        return self._unpacked[0]

    def group(self, results: Sequence[Any] | None = None) -> Group:
        """Sorts out the results of `unpacker`. Without them, it shows how many there are of each kind."""
        found = iter(results or self.unpacker.results)
        return Group(*([next(found) for _ in range(count)] for count in self._unpacked[1]))

    @cached_property
    def decoder(self) -> Formula:
        def decode(*operands: Expr) -> list[Expr]:
            group = self.unpack(*operands)
            scaled = (
                group.scale_of(index) * (to_float(word >> shift & 0xFF) - float(self.zero))
                for index, word in enumerate(group.words)
                for shift in range(0, 32, 8)
            )
            return [sum(group.biases, each) for each in scaled]

        return trace(decode, 1 + len(self.fields))

    def quantize(self, values: Array) -> Array:
        """[..., n] floats to [..., n / block] blocks."""
        columns = values.astype(np.float32).reshape(*values.shape[:-1], -1, self.dtype.block)
        blocks = np.empty(columns.shape[:-1], self.dtype.item)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            items = self.encoder.evaluate(NUMPY, *np.ascontiguousarray(np.moveaxis(columns, -1, 0)))
        for name, item in zip(blocks.dtype.names or (), items, strict=True):
            blocks[name] = item
        return blocks

    def dequantize(self, blocks: Array) -> Array:
        flat, values = blocks.reshape(-1), np.empty((blocks.size, self.groups, GROUP), np.float32)
        for start in range(0, len(flat), _CACHED_BLOCKS):
            some = slice(start, start + _CACHED_BLOCKS)
            named = zip(flat.dtype.names or (), self.stored, strict=True)
            items = (flat[some][name].astype(np.float32 if kind == HALF else np.uint32) for name, kind in named)
            fields, count = self.arranger.evaluate(NUMPY, *items), len(self.own)
            for group, index in enumerate(np.arange(self.groups, dtype=np.uint32)):
                operands = index, *fields[group * count :][:count], *fields[self.groups * count :]
                with np.errstate(invalid="ignore"):
                    values[some, group] = np.stack(self.decoder.evaluate(NUMPY, *operands)).T
        return values.reshape(*blocks.shape[:-1], -1)


_CACHED_BLOCKS = 4096  # NumPy keeps every step of a formula, and so many fit the cache.
