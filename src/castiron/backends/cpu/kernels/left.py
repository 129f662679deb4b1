"""A product's left operand, and the phase that brings it into the form that its `Dot` reads."""

from collections.abc import Mapping
from dataclasses import dataclass

from castiron.backends.cpu.dots import CHUNK, Dot, dot_for
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.pack import lines_of
from castiron.backends.cpu.kernels.panels import Packer
from castiron.backends.cpu.kernels.row_program import Known, Piece, RowProgram
from castiron.backends.cpu.kernels.rows import row_tasks
from castiron.backends.cpu.kernels.skeleton import Specs
from castiron.backends.cpu.llvm import CACHE_LINE, I8, Pointer, Value, ceil_div, first_lanes, loop, minimum, select
from castiron.backends.signature import Form
from castiron.ir.buffers import Panels
from castiron.ir.dims import Extent, fixed, round_up
from castiron.ir.dtypes import U8
from castiron.ir.graph import Node, Result
from castiron.ir.schedule import Kernel
from castiron.primitives import Matmul

_CROWDED = 2048  # Rows that lie a multiple of this apart fight over the same sets of the first-level cache.


def products(kernel: Kernel) -> list[Node]:
    return [node for node in kernel.nodes if isinstance(node.op, Matmul)]


@dataclass(frozen=True)
class Left:
    """Rows that are read where they lie."""

    name: str
    dot: Dot
    rows: Extent
    depth: Extent

    @property
    def tile_rows(self) -> int:
        return self.dot.tile_rows(self.dot.isa.panel_vectors)

    @property
    def row_bytes(self) -> int:
        """From a tile's row to the next."""
        return fixed(self.depth) // self.dot.run * self.dot.left_bytes

    @property
    def step_bytes(self) -> int:
        return self.dot.left_bytes

    def scratch(self) -> dict[str, Result]:
        return {}

    def prepare(self, frame: Frame) -> None:
        for _ in frame.tasks(0):
            pass

    def tile(self, frame: Frame, index: Value) -> tuple[Value, Value, Pointer]:
        """A tile's first row, its height and its values. Heights are as even as can be."""
        rows = frame.size(self.rows)
        top, bottom = (rows * each // ceil_div(rows, self.tile_rows) for each in (index, index + 1))
        return top, bottom - top, frame[(*frame.kernel.scratch, self.name)[0]].cast(I8) + top * self.row_bytes


class PreparedLeft(Left):
    """Rows that pass through the prologue, and are rounded or quantised."""

    @property
    def row_bytes(self) -> int:
        size = round_up(fixed(self.depth), CHUNK) // self.dot.run * self.dot.left_bytes
        return round_up(size, CACHE_LINE) | CACHE_LINE  # An odd number of lines is never crowded.

    def scratch(self) -> dict[str, Result]:
        return {"left": Result((self.rows, self.row_bytes), U8)}

    def prepare(self, frame: Frame) -> None:
        prologue = list(frame.kernel.nodes[: frame.kernel.nodes.index(products(frame.kernel)[0])])
        for row in row_tasks(frame, frame.length(self.name), fixed(self.depth)):
            self.prepare_row(RowProgram(frame, prologue, row), frame.row(frame.kernel.scratch[0], row))

    def prepare_row(self, program: RowProgram, target: Pointer) -> None:
        depth, lanes = fixed(self.depth), self.dot.isa.lanes
        for first in loop(0, depth, CHUNK):
            chunk = []
            for column in (first + offset for offset in range(0, CHUNK, lanes)):
                mask = first_lanes(depth - column, lanes) if depth % CHUNK else None
                piece, known = Piece(column, 0, lanes, mask), Known()
                values = program.value(self.name, piece, known)
                program.store_piece(piece, known)
                chunk.append(values if mask is None else select(mask, values, 0.0))
            self.dot.prepare(chunk, target + self.dot.left_size(first))


class TransposedLeft(Left):
    """Columns, packed into a panel for each tile. The depth may then be a run-time size."""

    @property
    def row_bytes(self) -> int:
        return self.dot.left_bytes

    @property
    def step_bytes(self) -> int:
        return self.tile_rows * self.dot.left_bytes

    def scratch(self) -> dict[str, Result]:
        steps = (self.depth + (self.dot.run - 1)) // self.dot.run
        return {"left": Result((-(-fixed(self.rows) // self.tile_rows), steps * self.step_bytes), U8)}

    def prepare(self, frame: Frame) -> None:
        assert self.dot.left_dtype
        target, layout = frame[frame.kernel.scratch[0]], Panels(self.tile_rows, self.dot.run)
        lines, are_columns = lines_of(frame, self.name)
        packer = Packer(frame.isa, lines, not are_columns, target, self.dot.left_dtype, layout)
        for band in frame.tasks(packer.bands()):
            packer.pack_band(band)

    def tile(self, frame: Frame, index: Value) -> tuple[Value, Value, Pointer]:
        top = index * self.tile_rows
        return top, minimum(fixed(self.rows) - top, self.tile_rows), frame.row(frame.kernel.scratch[0], index)


def left_operand(isa: Isa, kernel: Kernel, buffers: Specs | Mapping[str, Form]) -> Left:
    first = products(kernel)[0]
    assert isinstance(first.op, Matmul) and not first.op.right_transposed
    name, right = first.inputs
    dot, (rows, depth) = dot_for(isa, buffers[right].dtype, first.op.precise), buffers[name].shape
    if first.op.left_transposed:
        return TransposedLeft(name, dot, depth, rows)
    left = Left(name, dot, rows, depth)
    ready = name in kernel.reads and buffers[name].dtype == dot.left_dtype and fixed(depth) % dot.run == 0
    in_place = ready and not buffers[name].borrowed and left.row_bytes % _CROWDED
    return left if in_place else PreparedLeft(name, dot, rows, depth)
