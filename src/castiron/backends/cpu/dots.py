"""The inner step of every matrix product, for each way of storing its right operand.

The left operand is rows, spread one word at a time. The right one is in `Panels`, so lanes run across outputs.
Each output adds its terms in order of depth whatever the tile's shape, which is why one row and many rows give
the same bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from castiron.backends.cpu.isa import Isa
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
    maximum,
)
from castiron.backends.cpu.vector_math import element_type, evaluate, narrow_all, widen
from castiron.formats import BLOCK_FORMATS, q8_0
from castiron.formats.base import BlockFormat, Field
from castiron.ir import dtypes
from castiron.ir.dtypes import DType
from castiron.ir.formula import trace

CHUNK = 32  # Left values are prepared this many at a time.
SIGN_BITS = 0x80808080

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


@dataclass(frozen=True)
class BlockDot(Dot):
    """Integer products within a block, scaled once at its end.

    A left block is ten words: 32 signed codes, an f32 scale, and the integer that a sum starts from, which takes
    back the 128 that some instruction sets need added to each right code.
    """

    terms: int = 1  # Left blocks in a step. Each holds what the rounding of the one before it lost.
    run = CHUNK
    _SCALE, _START, _WORDS = 8, 9, 10

    @property
    def left_bytes(self) -> int:
        return 4 * self._WORDS * self.terms

    def tile_rows(self, vectors: int) -> int:
        return super().tile_rows(vectors) // 2  # Each sum has an integer twin.

    def prepare(self, chunk: Sequence[Value], target: Pointer) -> None:
        for term in range(self.terms):
            words = target.cast(I32) + term * self._WORDS
            peak = reduce(maximum, (evaluate(trace(q8_0.magnitude, 1), each)[0] for each in chunk)).fold(maximum)
            scale, inverse = evaluate(trace(q8_0.scale_and_inverse, 1), peak)
            shifter = 1.5 * 2**23  # Adding this leaves the nearest integer in the lowest bits.
            shifted = [fma(values, inverse, shifter) for values in chunk]
            words.store(join(shifted).view(I32).to(I8))
            words[self._SCALE] = scale.view(I32)
            if self.isa.right_bytes_unsigned:  # The shifters' bits fall off the top of this product.
                words[self._START] = join(shifted).view(I32).sum() * -128
            chunk = [fma(shifter - codes, scale, values) for codes, values in zip(shifted, chunk, strict=True)]

    def step(self, tile: Tile, lefts: Sequence[Pointer], right: Pointer, masks: Masks) -> None:
        panel = BlockPanel(self.isa, BLOCK_FORMATS[self.dtype], right, self.isa.panel_rows)
        if self.terms > 1 and len(tile) == 1:  # So much work for each byte leaves too few loads in flight.
            size = self.right_bytes * self.isa.panel_rows
            for line in range(2 * size, 3 * size, CACHE_LINE):
                (right + line).prefetch()
        for term in range(self.terms):
            self._add_term(tile, [left.cast(I32) + term * self._WORDS for left in lefts], panel)

    def _add_term(self, tile: Tile, lefts: Sequence[Pointer], panel: "BlockPanel") -> None:
        isa, firsts = self.isa, range(0, len(tile[0]) * self.isa.lanes, self.isa.lanes)
        starts = [words[self._START] if isa.right_bytes_unsigned else I32(0) for words in lefts]
        exact = [[start.splat(isa.lanes) for _ in firsts] for start in starts]
        for quad in range(CHUNK // 4):
            # Each word is unpacked where it is needed, and LLVM drops the rest of the formula.
            codes = [panel.flip(panel.unpack(first)[1 + quad]) for first in firsts]
            for sums, words in zip(exact, lefts, strict=True):
                left = words[quad].splat(isa.lanes)
                sums[:] = [isa.dot_bytes(total, left, column) for total, column in zip(sums, codes, strict=True)]
        scales = [panel.unpack(first)[0] for first in firsts]
        for totals, sums, words in zip(tile, exact, lefts, strict=True):
            left_scale = words[self._SCALE].view(F32)
            for total, integer, scale in zip(totals, sums, scales, strict=True):
                total.value = fma(integer.to(F32), scale * left_scale, total.value)


@dataclass(frozen=True)
class BlockPanel:
    """One block of each of a panel's `rows` rows, field by field.

    Where the instruction set wants unsigned codes, words are stored with each byte's top bit flipped. For codes
    that fill their bytes, the flips in `load` and in `BlockDot` then cancel while compiling.
    """

    isa: Isa
    block: BlockFormat
    start: Pointer
    rows: int

    def _at(self, field: Field, row: Index) -> Pointer:
        return (self.start + field.offset * self.rows).cast(I16 if field.is_half else I32) + row

    def flip(self, words: Value) -> Value:
        return words ^ SIGN_BITS if self.isa.right_bytes_unsigned else words

    def load(self, row: Index, lanes: int) -> list[Value]:
        stored = [(field, self._at(field, row).load(lanes)) for field in self.block.fields]
        return [self.isa.widen_f16(value) if field.is_half else self.flip(value) for field, value in stored]

    def store(self, row: Index, values: Sequence[Value]) -> None:
        for field, value in zip(self.block.fields, values, strict=True):
            self._at(field, row).store(self.isa.round_to_f16(value) if field.is_half else self.flip(value))

    def unpack(self, row: int) -> list[Value]:
        return evaluate(self.block.unpacker, *self.load(row, self.isa.lanes))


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
