"""Row work as a launch of its own, and sums down the columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from castiron.backends.gpu.frame import Code, Frame, Launch, Tasks, masked_load, number
from castiron.backends.gpu.instructions import await_earlier
from castiron.backends.gpu.kernels.row_program import RowProgram, normalized_head, turned_head
from castiron.backends.gpu.kernels.skeleton import Skeleton, size_of
from castiron.backends.gpu.source import Index, Term, Value, Variable, ceil_div, loop, power_of_two, tl
from castiron.backends.gpu.tile import Columns, Rows, Tile
from castiron.ir.dims import Extent, Shape, Sizes, fixed
from castiron.ir.graph import Node, Pattern
from castiron.primitives import AddRows, CacheWrite

_SUMMERS = 5  # Programs on each processor, if they sum down the columns. Each leaves a row of partial sums.


def walked_shape(frame: Frame, node: Node) -> Shape:
    names = node.inputs[:1] if isinstance(node.op, CacheWrite) else node.outputs
    return max((frame.forms[name].shape for name in (node.inputs if isinstance(node.op, AddRows) else names)), key=len)


class ColumnSums:
    """Programs leave partial sums, and a second launch adds them in a fixed order."""

    _TILE = 256, 16

    def __init__(self, frame: Frame, nodes: Sequence[Node], most: Extent) -> None:
        self._frame = frame
        self.nodes = [node for node in nodes if isinstance(node.op, AddRows)]
        for node in self.nodes:
            reserved = frame.forms.get(self._partials(node))
            rows = most + (reserved.shape[0] if reserved else 0)  # Either of two ways to launch may use them.
            frame.reserve(self._partials(node), (rows, walked_shape(frame, node)[-1]))

    def _partials(self, node: Node) -> str:
        return f"partials_{node.outputs[0]}"

    def put(self, node: Node, index: Index, columns: Columns, terms: Value) -> None:
        row = Rows.one(index)
        self._frame.store(self._partials(node), Tile(row, columns), tl.sum(terms, 0)[None, :])

    def clear(self, node: Node, index: Index, columns: Columns) -> None:
        self.put(node, index, columns, tl.zeros([1, columns.size], tl.float32))
        tl.debug_barrier()

    def add(self, node: Node, index: Value, columns: Columns, terms: Value) -> None:
        """For a program with no registers to spare. No other adds to these sums, so their order is fixed."""
        addresses = self._frame.row(self._partials(node), index) + columns.indices
        tl.atomic_add(addresses, tl.sum(terms, 0)[None, :], sem="relaxed")

    def launches(self, partials: int | Sequence[int]) -> Iterator[Launch]:
        """Given how many rows of partial sums each node has, or all have."""
        counts = (partials,) * len(self.nodes) if isinstance(partials, int) else tuple(partials)
        tasks = tuple(ceil_div(self._frame.forms[node.outputs[0]].width, self._TILE[1]) for node in self.nodes)
        yield Launch(Code(tuple((self._finish, index) for index in range(len(tasks))), warps=8), tasks, counts)

    def _finish(self, tasks: Tasks, index: int) -> None:
        frame, (height, width), node = self._frame, self._TILE, self.nodes[index]
        for task in tasks():
            columns = Columns.span(task * width, width, frame.forms[node.outputs[0]].width)
            sums = Variable(tl.zeros([height, width], tl.float32))
            length = frame.forms[node.outputs[0]].width  # The totals may repeat along a row.
            count = number(index) * (frame.forms[self._partials(node)].width // length)
            for first in loop(0, count, height):
                tile = Tile(Rows.span(first, height, count), columns)
                places = frame[self._partials(node)] + tile.rows.indices * length + columns.indices
                sums.value += masked_load(places, tile.inside(length))
            totals = Tile(Rows.one(0), columns)
            frame.store(node.outputs[0], totals, frame.load(node.inputs[0], totals) + tl.sum(sums.value, 0)[None, :])


class RowPass:
    """`nodes` over a matrix or a vector. `given` makes the values that come from elsewhere."""

    def __init__(
        self,
        frame: Frame,
        nodes: Sequence[Node],
        shape: Shape,
        given: Callable[[Tile], Mapping[str, Term]] | None = None,
    ) -> None:
        self._frame, self._nodes, self._given, self._head = frame, nodes, given, turned_head(nodes)
        self._rows, self._width = shape[0] if len(shape) > 1 else 1, fixed(shape[-1])
        whole = any(node.op.pattern is Pattern.ROW for node in nodes)
        summing = any(isinstance(node.op, AddRows) for node in nodes)
        self._unpacks = any(frame.forms[name].dtype.block > 1 for node in nodes for name in node.inputs)
        # The values of a tile and of a thread: a whole block, or fewer where more must be held at once.
        values, each = (4096, 32) if self._unpacks else (1024 if given or (summing and whole) else 2048, 8)
        self._normalized = normalized_head(nodes)
        self._columns = (
            power_of_two(self._normalized or self._width) if whole else min(power_of_two(self._width), 32 * each)
        )
        self._height = max(values // self._columns, 1)
        self._strips = -(-self._width // (self._normalized or self._columns))
        self.warps = min(max(self._height * self._columns // (32 * each), 4), 16)
        self._summers = ceil_div(_SUMMERS * frame.target.processors, self._strips) if summing else 0
        self.sums = ColumnSums(frame, nodes, min(self.bands(frame.bounds), self._summers))

    def bands(self, sizes: Sizes) -> int:
        """How many programs share the rows of a strip."""
        tiles = ceil_div(size_of(self._rows, sizes), self._height)
        return int(min(tiles, self._summers or tiles))

    def tasks(self, sizes: Sizes) -> int:
        return self.bands(sizes) * self._strips

    def _strip(self, index: Value) -> Columns:
        if self._normalized:
            return Columns.head(index, self._normalized, self._width)
        return Columns.span(index * self._columns, self._columns, self._width, self._head, not self._unpacks)

    def trace(self, tasks: Tasks) -> None:
        frame, height = self._frame, self._height
        count = frame.size(self._rows)
        for task in tasks():
            band, columns = task // self._strips, self._strip(task % self._strips)
            if not self._summers:
                self._run(Tile(Rows.span(band * height, height, count), columns), early=True)
                continue
            await_earlier(frame.target)
            totals = [Variable(tl.zeros([height, self._columns], tl.float32)) for _ in self.sums.nodes]
            for first in loop(band * height, count, self._summers * height):
                program = self._run(Tile(Rows.span(first, height, count), columns), early=False)
                for node, total in zip(self.sums.nodes, totals, strict=True):
                    total.value += program.terms(node)
            for node, total in zip(self.sums.nodes, totals, strict=True):
                self.sums.put(node, band, columns, total.value)

    def _run(self, tile: Tile, early: bool) -> RowProgram:
        program = RowProgram(self._frame, self._nodes, tile)
        program.load_inputs(only_steady=True)
        if early:
            await_earlier(self._frame.target)
        program.load_inputs(only_steady=False)
        program.give(self._given(tile) if self._given else {})
        program.store()
        return program


def row_launches(passes: Sequence[RowPass], sizes: Sizes, numbers: tuple[int, ...] = ()) -> Iterator[Launch]:
    """Passes that do not depend on each other. Those with as many warps share a launch."""
    for warps in sorted({each.warps for each in passes}):
        alike = [each for each in passes if each.warps == warps]
        code = Code(tuple((each.trace,) for each in alike), warps, early=True)
        yield Launch(code, tuple(each.tasks(sizes) for each in alike), numbers)
    for each in passes:
        yield from each.sums.launches(each.bands(sizes))


class RowKernel(Skeleton):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self._pass = RowPass(frame, frame.kernel.nodes, walked_shape(frame, self.node))

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        return row_launches([self._pass], sizes)
