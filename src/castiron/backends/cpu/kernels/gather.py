"""Row look-up, also in a table that lies in panels because the head shares it."""

from castiron.backends.cpu.dots import BlockPanel
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.matmul import weight_layout
from castiron.backends.cpu.kernels.rows import row_tasks
from castiron.backends.cpu.kernels.skeleton import Skeleton, Specs
from castiron.backends.cpu.llvm import I64, loop, vectors
from castiron.backends.cpu.vector_math import evaluate, widen
from castiron.formats import BLOCK_FORMATS
from castiron.ir.buffers import Panels
from castiron.ir.dtypes import F32
from castiron.ir.schedule import Kernel


def gather(frame: Frame) -> None:
    ((_, (table, indices), (output,)),) = frame.kernel.nodes
    isa, (_, dtype, layout), width = frame.isa, frame.forms[table], frame.forms[table].width
    for row in row_tasks(frame, frame.length(output), width):
        index, target = frame[indices][row].to(I64), frame.row(output, row)
        if layout is None:
            for column, mask in vectors(width, isa.lanes):
                (target + column).store((frame.row(table, index) + column).load(isa.lanes, mask), mask)
        elif block := BLOCK_FORMATS.get(dtype):
            lane = index % layout.rows
            for column in loop(0, width, layout.run):
                start = frame[table] + layout.position(index - lane, column, width) // dtype.block * dtype.item.itemsize
                fields = BlockPanel(isa, block, start, layout.rows).load(lane, 1)
                for offset, value in enumerate(evaluate(block.decoder, *fields)):
                    target[column + offset] = value
        else:
            for column in loop(0, width, layout.run):
                stored = (frame[table] + layout.position(index, column, width)).load(layout.run)
                (target + column).store(widen(isa, stored, dtype))


def _layouts(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Panels]:
    table = specs[kernel.nodes[0].inputs[0]]
    return {} if table.dtype == F32 else {table.name: weight_layout(isa, table)}


SKELETON = Skeleton((gather,), layouts=_layouts)
