"""Two layers of products, a tile of rows at a time. Every sum has the order that it has in a product alone."""

from collections.abc import Sequence

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.matmul import layouts
from castiron.backends.cpu.kernels.row_program import RowProgram
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.cpu.kernels.tile_product import HeldTile
from castiron.backends.cpu.llvm import F32, I8, Value, ceil_div, loop, minimum, stack
from castiron.ir.dims import fixed, round_up
from castiron.ir.graph import Node, Specs
from castiron.primitives import Matmul

_WEIGHT_BYTES = 640 << 10  # Each tile reads all the weights, so they must stay in the second-level cache.
_STACK_COLUMNS, _TASK_TILES = 8192, 4


def wins(first: Specs, second: Specs) -> bool:
    weights = [*first, *second]
    on_stack = sum(fixed(extent) for each in weights for extent in each.shape)
    return sum(each.nbytes({}) for each in weights) <= _WEIGHT_BYTES and on_stack <= _STACK_COLUMNS


class _Layer:
    def __init__(self, frame: Frame, nodes: Sequence[Node]) -> None:
        self._frame, self._products = frame, [node for node in nodes if isinstance(node.op, Matmul)]
        first = nodes.index(self._products[0])
        self.prologue, self._epilogue = list(nodes[:first]), list(nodes[first + len(self._products) :])
        self.width = frame.forms[self._products[0].outputs[0]].width
        self._pitch = round_up(self.width, max(frame.isa.panel_rows, 32))
        self.tile = HeldTile(frame, self._products[0], self._pitch)
        self._sums = {node.outputs[0]: stack(F32, self.tile.most_rows * self._pitch) for node in self._products}

    def multiply(self, height: Value, wanted: str, top: Value) -> None:
        """`wanted` is the matrix whose tile at `top` will be touched next."""
        form = self._frame.forms[wanted]
        span = self._frame.row(wanted, top).cast(I8), self.tile.most_rows * form.dtype.nbytes(form.width)
        for node in self._products:
            self.tile.multiply(height, node.inputs[1], (0, self.width), self._sums[node.outputs[0]], span)

    def results(self, top: Value, row: Value) -> RowProgram:
        given = {name: sums + row * self._pitch for name, sums in self._sums.items()}
        return RowProgram(self._frame, self._epilogue, top + row, given)


def multiply_twice(frame: Frame) -> None:
    nodes, cut = frame.kernel.nodes, frame.kernel.chained
    first, second = _Layer(frame, nodes[:cut]), _Layer(frame, nodes[cut:])
    rows, tile_rows = frame.length(nodes[cut].outputs[0]), min(first.tile.most_rows, second.tile.most_rows)
    source = nodes[0].inputs[0]
    for task in frame.tasks(ceil_div(rows, _TASK_TILES * tile_rows)):
        start = task * (_TASK_TILES * tile_rows)
        for top in loop(start, minimum(start + _TASK_TILES * tile_rows, rows), tile_rows):
            height = minimum(rows - top, tile_rows)
            for row in loop(height):
                first.tile.fill(row, RowProgram(frame, first.prologue, top + row))
            first.multiply(height, source, top + tile_rows)
            for row in loop(height):
                second.tile.fill(row, first.results(top, row))
            second.multiply(height, frame.kernel.writes[-1], top)
            for row in loop(height):
                second.results(top, row).store(0, second.width, second.width)


SKELETON = Skeleton((multiply_twice,), layouts=layouts)
