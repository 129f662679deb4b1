"""The loop in which products spend their time: a tile of rows times a panel."""

from collections.abc import Callable, Iterable

from castiron.backends.cpu.dots import add_to_tile, dot_for, load_tile, store_tile, zero_tile
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.left import Left, PreparedLeft
from castiron.backends.cpu.kernels.row_program import RowProgram
from castiron.backends.cpu.llvm import (
    BOOL,
    CACHE_LINE,
    I8,
    Index,
    Pointer,
    Value,
    ceil_div,
    loop,
    minimum,
    select,
    specialize,
    stack,
    subroutine,
    when,
)
from castiron.ir.dims import fixed
from castiron.ir.graph import Node

_DEEP = 16384


def is_deep(left: Left) -> bool:
    """Over a vocabulary, one running sum would swamp the many small terms. Each slice then has a sum of its own."""
    return isinstance(left.depth, int) and left.depth > _DEEP


def tile_product(left: Left, sums_pitch: int, columns: int) -> Callable[..., None]:
    """For outputs of up to `columns`, which may leave some of a panel's vectors empty."""
    dot, vectors = left.dot, min(left.dot.isa.panel_vectors, -(-columns // left.dot.isa.lanes))
    step_bytes = dot.right_bytes * dot.isa.panel_rows

    def lines(pace: Value) -> Iterable[Index]:
        return range(0, step_bytes, CACHE_LINE) if step_bytes <= 2 * CACHE_LINE else loop(0, pace, CACHE_LINE)

    def multiply_tile(
        rows: Pointer,
        count: Value,
        panel: Pointer,
        steps: Value,
        sums: Pointer,
        resume: Value,
        ahead: Pointer,
        pace: Value,
    ) -> None:
        """sums = rows @ panel, or += if `resume`. Each step also prefetches `pace` more bytes from `ahead` on."""
        # The usual tile, whole and with one line to fetch a step, has a loop of its own with no branch in it.
        is_usual = count.eq(left.tile_rows) & (pace <= CACHE_LINE)
        for case in specialize(select(is_usual, 0, count), range(left.tile_rows + 1)):
            height = case or left.tile_rows
            tile = zero_tile(dot.isa, height, vectors)
            with when(resume & (not is_deep(left))):
                load_tile(tile, sums, sums_pitch)
            for step in loop(steps):
                for offset in lines(pace) if case else [0]:
                    (ahead + step * pace + offset).prefetch()
                lefts = [rows + step * left.step_bytes + row * left.row_bytes for row in range(height)]
                dot.step(tile, lefts, panel + step * step_bytes, [None] * vectors)
            with when(resume & is_deep(left)):
                add_to_tile(tile, sums, sums_pitch)
            store_tile(tile, sums, sums_pitch)

    return subroutine(multiply_tile)


class HeldTile:
    """A tile of a product's left operand on the stack, for weights so small that they stay in the cache."""

    def __init__(self, frame: Frame, node: Node, sums_pitch: int) -> None:
        name, right = node.inputs
        self._frame = frame
        self._left = PreparedLeft(name, dot_for(frame.isa, frame.forms[right].dtype), *frame.forms[name].shape)
        self.most_rows = self._left.tile_rows
        self._rows = stack(I8, self.most_rows * self._left.row_bytes)
        self._multiply_tile = tile_product(self._left, sums_pitch, frame.forms[node.outputs[0]].width)

    def fill(self, row: Value, program: RowProgram) -> None:
        self._left.prepare_row(program, self._rows + row * self._left.row_bytes)

    def multiply(
        self,
        height: Value,
        right: str,
        columns: tuple[Index, Index],
        sums: Pointer,
        wanted: tuple[Pointer, Index] | None = None,
    ) -> None:
        """Meanwhile it fetches the bytes that are `wanted` next: their start, and their count."""
        dot = self._left.dot
        steps, (start, stop) = ceil_div(fixed(self._left.depth), dot.run), columns
        pace = minimum(ceil_div(wanted[1] * dot.isa.panel_rows, steps * (stop - start)), CACHE_LINE) if wanted else 0
        for column in loop(start, stop, dot.isa.panel_rows):
            panel = self._frame[right].cast(I8) + column * steps * dot.right_bytes
            ahead = wanted[0] + (column - start) // dot.isa.panel_rows * steps * pace if wanted else panel
            self._multiply_tile(self._rows, height, panel, steps, sums + column, BOOL(False), ahead, pace)
