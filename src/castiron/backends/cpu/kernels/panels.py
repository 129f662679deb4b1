"""Copies a matrix of any type and layout into `Panels`."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from castiron.backends.cpu.blocks import BlockPanel
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.llvm import F32, I8, I64, Index, Pointer, Value, ceil_div, first_lanes, loop, minimum, when
from castiron.backends.cpu.vector_math import element_type, evaluate, narrow, transpose, widen
from castiron.formats import BLOCK_FORMATS
from castiron.formats.base import GROUP
from castiron.ir import dtypes
from castiron.ir.buffers import Panels
from castiron.ir.dims import round_up
from castiron.ir.dtypes import DType


class Lines(NamedTuple):
    """A matrix as the lines along which it can be read a vector at a time."""

    number: Index
    length: Index
    read: Callable[[Value, int, Value], list[Value]]  # (first line, lines, start) to f32. Beyond the edges lie zeros.
    multiple: int = 1  # Of the lines that can be read together.
    pairs: "Lines | None" = None  # The same bf16 lines, with each two values as the bits of one f32.


def row_lines(isa: Isa, start: Pointer, dtype: DType, pitch: Index, rows: Index, columns: Index) -> Lines:
    def load(first: Value, count: int, column: Value, lanes: int) -> list[Value]:
        inside, corner = first_lanes(columns - column, lanes), start.cast(element_type(dtype)) + column
        lines = [(corner + (first + i) * pitch, first + i < rows) for i in range(count)]
        for line, _ in lines:  # So many streams at once are too much for the hardware.
            (line + 8 * isa.lanes).prefetch()
        return [line.load(lanes, inside & exists) for line, exists in lines]

    def read(first: Value, count: int, column: Value) -> list[Value]:
        return [widen(isa, each, dtype) for each in load(first, count, column, isa.lanes)]

    def read_pairs(first: Value, count: int, pair: Value) -> list[Value]:
        return [each.view(F32) for each in load(first, count, pair * 2, 2 * isa.lanes)]

    return Lines(
        rows, columns, read, pairs=Lines(rows, ceil_div(columns, 2), read_pairs) if dtype == dtypes.BF16 else None
    )


def panel_step(start: Pointer, dtype: DType, layout: Panels, columns: Index, row: Value, column: Value) -> Pointer:
    """The step of the panel that holds (row, column)."""
    steps = row // layout.rows * ceil_div(columns, layout.run) + column // layout.run
    return start.cast(I8) + steps * dtype.nbytes(layout.rows * layout.run)


def read_together(layout: Panels) -> int:
    """So many columns."""
    return min(layout.run, GROUP)


def read_columns(
    isa: Isa, start: Pointer, dtype: DType, layout: Panels, columns: Index, row: Value, column: Value, rows: int
) -> list[Value]:
    """Those that are read together with `column`, as f32, for `rows` rows from `row` on."""
    step = panel_step(start, dtype, layout, columns, row, column)
    if block := BLOCK_FORMATS.get(dtype):
        return BlockPanel(isa, block, step, layout.rows).decode(column % layout.run // GROUP, row % layout.rows, rows)
    stored = (step.cast(element_type(dtype)) + row % layout.rows * layout.run).load(rows * layout.run)
    if layout.run == 1:
        return [widen(isa, stored, dtype)]
    picks = (range(first, rows * layout.run, layout.run) for first in range(layout.run))
    return [widen(isa, stored.shuffle(each) if rows > 1 else stored.lane(each[0]), dtype) for each in picks]


def column_lines(isa: Isa, start: Pointer, dtype: DType, layout: Panels, rows: Index, columns: Index) -> Lines:
    """Of a matrix that is in panels already. Past its last column lie repeats."""

    def read(first: Value, count: int, row: Value) -> list[Value]:
        wanted = (minimum(first + i, columns - 1) for i in range(0, count, read_together(layout)))
        return [line for at in wanted for line in read_columns(isa, start, dtype, layout, columns, row, at, isa.lanes)]

    return Lines(columns, rows, read, read_together(layout))


class Packer(NamedTuple):
    """The source's lines become the target's rows, or if `across`, its columns. The work goes band by band."""

    isa: Isa
    source: Lines
    across: bool
    target: Pointer
    dtype: DType
    layout: Panels

    @property
    def _band(self) -> int:
        return max(self.isa.lanes, self.source.multiple, self.layout.run if self.across else 1)

    def _padded_rows(self, rows: Index) -> Value:
        return ceil_div(rows, self.layout.rows) * self.layout.rows

    @property
    def _advance(self) -> int:
        """From band to band. Where a panel has fewer rows than a vector, the last lines of a band go unused."""
        return self.layout.rows if not self.across and self.layout.rows < self.isa.lanes else self._band

    def bands(self) -> Value:
        return ceil_div(self.source.number if self.across else self._padded_rows(self.source.number), self._advance)

    def pack_band(self, band: Value) -> None:
        lanes, source, first = self.isa.lanes, self.source, band * self._advance
        if self.across:
            for row in loop(0, self._padded_rows(source.length), min(lanes, self.layout.rows)):
                self._store(row, first, source.number, source.read(first, self._band, row))
            return
        if source.pairs and (self.dtype, self.layout.run) == (dtypes.BF16, 2):  # Half as much to turn.
            self._replace(source=source.pairs, dtype=dtypes.F32, layout=Panels(self.layout.rows, 1)).pack_band(band)
            return
        stride = round_up(self.layout.run, lanes)
        for column in loop(0, source.length, stride):
            squares = [source.read(first, self._band, column + i) for i in range(0, stride, lanes)]
            for top in range(0, self._band, lanes):
                with when(first + top < self._padded_rows(source.number)):
                    values = [each for square in squares for each in transpose(square[top : top + lanes])]
                    self._store(first + top, column, source.length, values)

    def pack(self) -> None:
        for band in loop(self.bands()):
            self.pack_band(band)

    def _store(self, row: Value, column: Value, columns: Index, values: list[Value]) -> None:
        """`values` are neighbouring columns, with lanes across the rows from `row` on."""
        isa, dtype, (rows, run) = self.isa, self.dtype, self.layout
        first_step = panel_step(self.target, dtype, self.layout, columns, row, column)
        for offset in range(0, len(values), run):
            with when(column + offset < I64(columns)):
                step = first_step + dtype.nbytes(rows * offset)
                if block := BLOCK_FORMATS.get(dtype):
                    items = evaluate(block.encoder, *values[offset : offset + run])
                    BlockPanel(isa, block, step, rows).store(row % rows, items)
                else:
                    stored = reduce(
                        Value.interleave, [narrow(isa, each, dtype) for each in values[offset : offset + run]]
                    )
                    wanted = stored.shuffle(range(min(rows, isa.lanes) * run))
                    (step + row % rows * dtype.nbytes(run)).store(wanted)
