"""Row look-up, also in a table that lies in panels because the head shares it, and its reverse."""

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.pack import right_layout
from castiron.backends.cpu.kernels.panels import read_columns, read_together
from castiron.backends.cpu.kernels.rows import row_tasks
from castiron.backends.cpu.kernels.skeleton import Skeleton, Specs
from castiron.backends.cpu.llvm import F32, I64, first_lanes, loop, minimum, stack, vectors
from castiron.formats import BLOCK_FORMATS
from castiron.ir.buffers import Panels
from castiron.ir.dims import round_up
from castiron.ir.schedule import Kernel

_STRIP = 64  # Columns that one task adds to. As it takes all rows in order, repeated indices need no care.


def gather(frame: Frame) -> None:
    (node,) = frame.kernel.nodes
    (table, indices), (output,) = node.inputs, node.outputs
    isa, (_, dtype, layout, _), width = frame.isa, frame.forms[table], frame.forms[table].width
    for row in row_tasks(frame, frame.length(output), width):
        index = frame[indices][row].to(I64)
        if layout is None:
            for column, mask in vectors(width, isa.lanes):
                frame.store(output, row, column, frame.load(table, index, column, mask), mask)
            continue
        chunk = round_up(read_together(layout), isa.lanes)
        values = stack(F32, chunk)
        for first in loop(0, width, chunk):
            for column in loop(first, minimum(first + chunk, width), read_together(layout)):
                for offset, value in enumerate(read_columns(isa, frame[table], dtype, layout, width, index, column, 1)):
                    values[column - first + offset] = value
            for offset in range(0, chunk, isa.lanes):
                mask = first_lanes(width - first - offset, isa.lanes)
                frame.store(output, row, first + offset, (values + offset).load(isa.lanes), mask)


def add_at(frame: Frame) -> None:
    table, indices, rows = frame.kernel.nodes[0].inputs
    lanes, width = frame.isa.lanes, frame.forms[table].width
    for strip in frame.tasks(-(-width // _STRIP)):
        for row in loop(frame.length(rows)):
            index = frame[indices][row].to(I64)
            for column in (strip * _STRIP + offset for offset in range(0, _STRIP, lanes)):
                mask = first_lanes(width - column, lanes)
                total = frame.load(table, index, column, mask) + frame.load(rows, row, column, mask)
                frame.store(table, index, column, total, mask)


def _layouts(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Panels]:
    table = specs[kernel.nodes[0].inputs[0]]
    return {table.name: right_layout(isa, table.dtype)} if table.dtype in BLOCK_FORMATS else {}


GATHER, ADD_AT = Skeleton((gather,), layouts=_layouts), Skeleton((add_at,))
