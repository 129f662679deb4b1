"""The inner step of every matrix product, for each way of storing its right operand.

The left operand is rows, spread one word at a time. The right one is in `Panels`, so lanes run across outputs.
Each output adds its terms in order of depth whatever the tile's shape, which is why one row and many rows give
the same bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from castiron.backends.cpu.blocks import BlockPanel
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.isa.base import ByteDot
from castiron.backends.cpu.llvm import (
    CACHE_LINE,
    F32,
    I8,
    I16,
    I32,
    Index,
    Pointer,
    Value,
    Variable,
    fma,
    join,
    loop,
    maximum,
)
from castiron.backends.cpu.vector_math import element_type, evaluate, narrow_all, widen
from castiron.formats import BLOCK_FORMATS, q8_0
from castiron.formats.base import GROUP, BlockFormat, Group
from castiron.formats.codes import EACH_BYTE
from castiron.ir import dtypes
from castiron.ir.dtypes import DType
from castiron.ir.formula import trace

CHUNK = GROUP  # Left values are prepared this many at a time.
# Bytes. A lone tile has too few loads in flight unless it asks early. One row does so only in block formats.
AHEAD = 4096

Tile = list[list[Variable]]  # [rows][vectors] of f32 sums.
Masks = Sequence[Value | None]  # One for each vector of a tile.


@dataclass(frozen=True)
class Dot(ABC):
    isa: Isa
    dtype: DType  # The right operand's.

    @property
    @abstractmethod
    def run(self) -> int:
        """The depth that one step covers."""

    @property
    @abstractmethod
    def left_bytes(self) -> int:
        """Of one row in one step."""

    @property
    def left_dtype(self) -> DType | None:
        """The type of prepared left values, if it is a plain one."""
        return None

    @property
    def right_bytes(self) -> int:
        """Of one output in one step."""
        return self.dtype.nbytes(self.run)

    def tile_rows(self, vectors: int) -> int:
        return self.isa.accumulators // vectors

    def left_size(self, depth: Index) -> Index:
        return depth // self.run * self.left_bytes

    @abstractmethod
    def prepare(self, chunk: Sequence[Value], target: Pointer) -> None:
        """Store `CHUNK` f32 values of a left row in the form that `step` reads."""

    @abstractmethod
    def step(self, tile: Tile, lefts: Sequence[Pointer], right: Pointer, masks: Masks) -> None:
        """Add one step's products to the tile. Pointers count bytes."""


class WideningDot(Dot):
    """f32 arithmetic, on f32, bf16 or f16."""

    run, left_bytes, left_dtype = 1, 4, dtypes.F32

    def prepare(self, chunk: Sequence[Value], target: Pointer) -> None:
        target.store(join(chunk))

    def step(self, tile: Tile, lefts: Sequence[Pointer], right: Pointer, masks: Masks) -> None:
        lanes, right = self.isa.lanes, right.cast(element_type(self.dtype))
        columns = [widen(self.isa, (right + i * lanes).load(lanes, mask), self.dtype) for i, mask in enumerate(masks)]
        for sums, left in zip(tile, lefts, strict=True):
            factor = left.cast(F32).load()
            for total, column in zip(sums, columns, strict=True):
                total.value = fma(column, factor, total.value)


@dataclass(frozen=True)
class PairDot(Dot):
    """Two bf16 products at a time."""

    kept_bits: int = -1  # Of each right word: 0xFFFF drops a second value that may be NaN.
    run, left_bytes, left_dtype = 2, 4, dtypes.BF16

    def prepare(self, chunk: Sequence[Value], target: Pointer) -> None:
        target.store(narrow_all(self.isa, chunk, dtypes.BF16))

    def step(self, tile: Tile, lefts: Sequence[Pointer], right: Pointer, masks: Masks) -> None:
        assert self.isa.dot_bf16
        lanes = self.isa.lanes
        columns = [(right.cast(I32) + i * lanes).load(lanes, mask) & self.kept_bits for i, mask in enumerate(masks)]
        for sums, left in zip(tile, lefts, strict=True):
            pair = left.cast(I32).load().splat(lanes)
            for total, column in zip(sums, columns, strict=True):
                total.value = self.isa.dot_bf16(total.value, pair, column)


def _pair_sums(values: Value) -> Value:
    """Counted among a group's values, they keep each pair's codes to a sum of 126, before rounding."""
    return (values + values.shuffle(lane ^ 1 for lane in range(values.type.lanes))) * (127 / 126)


@dataclass(frozen=True)
class BlockDot(Dot):
    """Integer products within a group, scaled once at its end.

    A left group is eight words of signed codes and an f32 scale. Then come the integer that each of the format's runs
    starts its sum from, which takes back the right codes' zero, and for a bias, the sum of the values.
    """

    terms: int = 1  # Left groups for each right one. Each holds what the rounding of the one before it lost.
    _SCALE, _STARTS = 8, 9

    @property
    def _block(self) -> BlockFormat:
        return BLOCK_FORMATS[self.dtype]

    @property
    def _runs(self) -> list[range]:
        return self._block.group().runs

    @property
    def bytes(self) -> ByteDot:
        return self.isa.byte_dot(self._block.bits)

    @property
    def _zero(self) -> int:
        """Of the right codes, as they reach the product."""
        return self._block.zero - 128 * self.bytes.signed

    @property
    def _words(self) -> int:
        return self._STARTS + len(self._runs) * bool(self._zero) + len(self._block.group().biases)

    @property
    def run(self) -> int:
        return self.dtype.block

    @property
    def left_bytes(self) -> int:
        return 4 * self._words * self.terms * self._block.groups

    def left_size(self, depth: Index) -> Index:
        return depth // GROUP * (self.left_bytes // self._block.groups)

    def tile_rows(self, vectors: int) -> int:
        return super().tile_rows(vectors) // 2  # Each sum has an integer twin.

    def prepare(self, chunk: Sequence[Value], target: Pointer) -> None:
        for term in range(self.terms):
            words = target.cast(I32) + term * self._words
            bounded = [*chunk, *map(_pair_sums, chunk)] if self.bytes.paired else chunk
            peak = reduce(maximum, (evaluate(trace(q8_0.magnitude, 1), each)[0] for each in bounded)).fold(maximum)
            scale, inverse = evaluate(trace(q8_0.scale_and_inverse, 1), peak)
            shifter = 1.5 * 2**23  # Adding this leaves the nearest integer in the lowest bits.
            shifted = [fma(values, inverse, shifter) for values in chunk]
            codes = join(shifted).view(I32) - F32(shifter).view(I32)
            words.store(codes.to(I8))
            words[self._SCALE] = scale.view(I32)
            for index, run in enumerate(self._runs if self._zero else ()):
                words[self._STARTS + index] = codes.shuffle(range(4 * run.start, 4 * run.stop)).sum() * -self._zero
            if self._block.group().biases:
                words[self._words - 1] = (codes.sum().to(F32) * scale).view(I32)
            chunk = [fma(shifter - each, scale, values) for each, values in zip(shifted, chunk, strict=True)]

    def step(self, tile: Tile, lefts: Sequence[Pointer], right: Pointer, masks: Masks) -> None:
        rows, groups = self.isa.panel_rows, self._block.groups
        panel, share = BlockPanel(self.isa, self._block, right, rows), self.right_bytes * rows // groups
        for group in loop(groups):
            for line in range(0, share, CACHE_LINE) if len(tile) == 1 else ():
                (right + group * share + (AHEAD + line)).prefetch()
            for term in range(self.terms):
                words = [left.cast(I32) + (group * self.terms + term) * self._words for left in lefts]
                for run in range(len(self._runs)):
                    self._add_run(tile, words, partial(panel.unpack, group), run)

    def _add_run(self, tile: Tile, lefts: Sequence[Pointer], unpack: Callable[[int], Group], run: int) -> None:
        """Each part of a group is unpacked where it is needed, and LLVM drops the rest of the formula."""
        isa, firsts = self.isa, range(0, len(tile[0]) * self.isa.lanes, self.isa.lanes)
        dot, quads, flip = self.bytes, self._runs[run], 128 * EACH_BYTE * self.bytes.signed
        starts = [words[self._STARTS + run] if self._zero else I32(0) for words in lefts]
        exact = [[start.splat(isa.lanes) for _ in firsts] for start in starts]
        for part in range(0, len(quads), dot.most_steps or len(quads)):
            partial_sums = [[(I16 * (2 * isa.lanes))(0) for _ in firsts] for _ in lefts] if dot.most_steps else exact
            for quad in quads[part:][: dot.most_steps or None]:
                codes = [unpack(first).words[quad] ^ flip for first in firsts]
                for sums, words in zip(partial_sums, lefts, strict=True):
                    left = words[quad].splat(isa.lanes)
                    sums[:] = [dot.step(total, left, column) for total, column in zip(sums, codes, strict=True)]
            for sums, pairs in zip(exact, partial_sums, strict=True) if dot.most_steps else ():
                sums[:] = [total + dot.widen(each) for total, each in zip(sums, pairs, strict=True)]
        groups = [unpack(first) for first in firsts]
        for totals, sums, words in zip(tile, exact, lefts, strict=True):
            for total, integer, group in zip(totals, sums, groups, strict=True):
                total.value = fma(integer.to(F32), group.scales[run] * words[self._SCALE].view(F32), total.value)
                for bias in group.biases if run == 0 else ():
                    total.value = fma(bias, words[self._words - 1].view(F32), total.value)


def dot_for(isa: Isa, dtype: DType, precise: bool = False) -> Dot:
    if dtype in BLOCK_FORMATS:
        return BlockDot(isa, dtype, terms=1 + precise)
    return PairDot(isa, dtype) if dtype == dtypes.BF16 and isa.dot_bf16 else WideningDot(isa, dtype)


def zero_tile(isa: Isa, rows: int, vectors: int) -> Tile:
    return [[Variable((F32 * isa.lanes)(0)) for _ in range(vectors)] for _ in range(rows)]


def _places(tile: Tile, start: Pointer, pitch: int) -> Iterator[tuple[Variable, Pointer]]:
    """Each sum, and its place in a row-major matrix."""
    for row, sums in enumerate(tile):
        for vector, total in enumerate(sums):
            yield total, start + (row * pitch + vector * total.value.type.lanes)


def load_tile(tile: Tile, start: Pointer, pitch: int) -> None:
    for total, place in _places(tile, start, pitch):
        total.value = place.load(total.value.type.lanes)


def add_to_tile(tile: Tile, start: Pointer, pitch: int) -> None:
    for total, place in _places(tile, start, pitch):
        total.value += place.load(total.value.type.lanes)


def store_tile(tile: Tile, start: Pointer, pitch: int) -> None:
    for total, place in _places(tile, start, pitch):
        place.store(total.value)
