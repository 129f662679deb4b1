"""Converts a matrix from a checkpoint to a weight's type and layout."""

from functools import reduce

from castiron.backends.cpu.dots import BlockPanel
from castiron.backends.cpu.frame import Form, Frame, Routine, Signature
from castiron.backends.cpu.llvm import I8, Pointer, Value, ceil_div, first_lanes, loop, minimum, when
from castiron.backends.cpu.vector_math import evaluate, narrow, transpose, widen
from castiron.formats import BLOCK_FORMATS
from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Dim
from castiron.ir.dtypes import DType
from castiron.ir.schedule import Kernel

ROWS, COLUMNS, PITCH = map(Dim, ("rows", "columns", "pitch"))


def pack_routine(source: DType, transposed: bool, target: BufferSpec) -> Routine:
    """Its arguments: the source, the target, then `ROWS`, `COLUMNS` and the source's `PITCH` in elements."""
    forms = {
        "target": Form((ROWS, COLUMNS), target.dtype, target.layout),
        "source": Form((COLUMNS if transposed else ROWS, PITCH), source, None),
    }
    return Routine(pack, Signature(Kernel((), ("source",), ("target",)), tuple(forms.items())))


def _columns(frame: Frame, row: Value, first: Value) -> list[Value]:
    """A square of the source as f32, one vector for each column. Beyond the edges lie zeros or repeats."""
    lanes, source = frame.isa.lanes, frame.forms["source"]
    transposed = source.shape[0] == COLUMNS
    (line, lines), (start, length) = [(row, frame.size(ROWS)), (first, frame.size(COLUMNS))][:: -1 if transposed else 1]
    mask = first_lanes(length - start, lanes)
    stored = ((frame.row("source", minimum(line + i, lines - 1)) + start).load(lanes, mask) for i in range(lanes))
    square = [widen(frame.isa, each, source.dtype) for each in stored]
    return square if transposed else transpose(square)


def pack(frame: Frame) -> None:
    isa, (_, dtype, layout) = frame.isa, frame.forms["target"]
    assert layout
    columns, stride = frame.length("target", 1), max(isa.lanes, layout.run)
    step_bytes = dtype.nbytes(layout.rows * layout.run)
    for panel in frame.tasks(ceil_div(frame.size(ROWS), layout.rows)):
        panel_start = frame["target"].cast(I8) + panel * ceil_div(columns, layout.run) * step_bytes
        for lane in loop(0, layout.rows, isa.lanes):
            for first in loop(0, columns, stride):
                row = panel * layout.rows + lane
                values = [each for i in range(0, stride, isa.lanes) for each in _columns(frame, row, first + i)]
                for offset in range(0, stride, layout.run):
                    with when(first + offset < columns):
                        step = panel_start + (first + offset) // layout.run * step_bytes
                        _store_step(frame, step, lane, values[offset : offset + layout.run])


def _store_step(frame: Frame, step: Pointer, lane: Value, values: list[Value]) -> None:
    _, dtype, layout = frame.forms["target"]
    assert layout
    if block := BLOCK_FORMATS.get(dtype):
        BlockPanel(frame.isa, block, step, layout.rows).store(lane, evaluate(block.encoder, *values))
    else:
        stored = reduce(Value.interleave, [narrow(frame.isa, each, dtype) for each in values])
        (step + lane * dtype.nbytes(layout.run)).store(stored)
