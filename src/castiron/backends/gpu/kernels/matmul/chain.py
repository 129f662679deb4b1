"""Two layers of products as one kernel. The hidden matrix passes through the registers, a slice at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from castiron.backends.gpu.frame import Frame, Launch, Tasks
from castiron.backends.gpu.kernels.row_program import RowProgram
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.maths import dot, narrow
from castiron.backends.gpu.source import STAGES, Index, Value, Variable, ceil_div, loop, power_of_two, tl
from castiron.backends.gpu.tile import Columns, Rows, Tile
from castiron.ir.dims import Sizes, fixed
from castiron.ir.dtypes import F32
from castiron.ir.graph import Node, Specs
from castiron.primitives import Matmul

_WIDEST = 256  # Of the input, and of the results together: a program holds whole rows of both.
_WEIGHT_BYTES = 2 << 20  # Every program reads all the weights.
_HELD_VALUES = 2 * 128 * 128  # Weights so few are held whole.


class Blocking(NamedTuple):
    rows: int
    hidden: int
    warps: int
    stages: int
    resident: int = 0


# By the wider of the input and the results.
_STREAMING = {128: Blocking(128, 64, 8, 3), 256: Blocking(128, 64, 8, 2)}
_HOLDING = {64: Blocking(128, 0, 4, 1), 128: Blocking(128, 0, 8, 3, resident=1)}
_SMALL = Blocking(64, 32, 4, 2)  # For GPUs with less shared memory.


def wins(first: Specs, second: Specs) -> bool:
    weights, results = [*first, *second], sum(power_of_two(fixed(each.shape[0])) for each in second)
    small = (
        max(fixed(first[0].shape[1]), results) <= _WIDEST and sum(each.nbytes({}) for each in weights) <= _WEIGHT_BYTES
    )
    return small and all(each.dtype != F32 for each in weights)


def _padded(size: int) -> int:
    return max(power_of_two(size), 16)


class _Layer(NamedTuple):
    products: list[Node]
    epilogue: list[Node]
    left: str

    @staticmethod
    def of(nodes: Sequence[Node]) -> "_Layer":
        products = [node for node in nodes if isinstance(node.op, Matmul)]
        return _Layer(products, list(nodes[len(products) :]), nodes[0].inputs[0])


class ChainKernel(Skeleton):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        nodes, cut = frame.kernel.nodes, frame.kernel.chained
        self._first, self._second = first, second = _Layer.of(nodes[:cut]), _Layer.of(nodes[cut:])
        self._dtype, names = frame.forms[first.left].dtype, (first.left, second.left, nodes[cut].outputs[0])
        self._widths = [frame.forms[name].width for name in names]
        depth, hidden, columns = map(_padded, self._widths)
        widest = max(depth, columns * len(second.products))
        values = hidden * (depth * len(first.products) + columns * len(second.products))
        holds = values <= _HELD_VALUES and max(widest, hidden * len(first.products)) <= max(_HOLDING)
        table, widest = (_HOLDING, max(widest, hidden * len(first.products))) if holds else (_STREAMING, widest)
        blocking = next(each for most, each in table.items() if widest <= most)
        blocking = blocking if frame.target.is_roomy else _SMALL
        self._blocking = blocking._replace(hidden=min(blocking.hidden // len(first.products) or hidden, hidden))

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        rows, _, warps, stages, resident = self._blocking
        tasks = ceil_div(self.rows(self._first.left, sizes), rows)
        yield Launch.of(self._trace, tasks=tasks, warps=warps, stages=stages, resident=resident)

    def _whole(self, axis: int) -> Columns:
        return Columns.span(0, _padded(self._widths[axis]), self._widths[axis])

    def _weights(self, first: Index) -> list[list[Value]]:
        """Each layer's, for a slice of the hidden columns, as [depth, columns]."""
        hidden = Columns.span(first, self._blocking.hidden, self._widths[1])
        tiles = (
            Tile(hidden.as_rows(self._widths[1]), self._whole(0)),
            Tile(self._whole(2).as_rows(self._widths[2]), hidden),
        )
        return [
            [tl.trans(self.frame.load(node.inputs[1], tile, self._dtype)) for node in layer.products]
            for layer, tile in zip((self._first, self._second), tiles, strict=True)
        ]

    def _trace(self, tasks: Tasks) -> None:
        frame, first, second, (height, step, *_) = self.frame, self._first, self._second, self._blocking
        held = self._weights(0) if step >= self._widths[1] else None
        for task in tasks(**({"num_stages": STAGES} if self._blocking.resident else {})):
            rows = Rows.span(task * height, height, frame.length(first.left))
            left, tile = frame.load(first.left, Tile(rows, self._whole(0)), self._dtype), Tile(rows, self._whole(2))
            sums = [Variable(tl.zeros(tile.shape, tl.float32)) for _ in second.products]
            for start in [0] if held else (each * step for each in loop(0, ceil_div(self._widths[1], step))):
                inner, outer = held or self._weights(start)
                hidden = self._hidden(Tile(rows, Columns.span(start, step, self._widths[1])), left, inner)
                for total, weights in zip(sums, outer, strict=True):
                    total.value = dot(frame.target, self._dtype, hidden, weights, total.value)
            self._finish(second, tile, [total.value for total in sums])

    def _hidden(self, tile: Tile, left: Value, weights: list[Value]) -> Value:
        target, inside = self.frame.target, tile.columns.inside(self._widths[1])
        program = self._finish(self._first, tile, [dot(target, self._dtype, left, each) for each in weights])
        values = program.unrounded(self._second.left)
        return narrow(target, values if inside is None else tl.where(inside, values, 0.0), self._dtype)

    def _finish(self, layer: _Layer, tile: Tile, sums: list[Value]) -> RowProgram:
        program = RowProgram(self.frame, layer.epilogue, tile)
        program.give({node.outputs[0]: each for node, each in zip(layer.products, sums, strict=True)})
        program.store()
        return program
