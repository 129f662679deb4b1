"""Row look-up, and its reverse."""

from collections.abc import Iterator

from castiron.backends.gpu.frame import Launch, Tasks, masked_load
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.source import Variable, ceil_div, loop, power_of_two, tl
from castiron.backends.gpu.tile import Columns, Rows, Tile
from castiron.ir.dims import Sizes

_TILE_VALUES, _SCAN = 1024, 1024


class _Strips(Skeleton):
    @property
    def _width(self) -> int:
        return self.frame.forms[self.node.inputs[0]].width

    @property
    def _columns(self) -> int:
        return min(power_of_two(self._width), _TILE_VALUES)

    @property
    def _strips(self) -> int:
        return -(-self._width // self._columns)


class GatherKernel(_Strips):
    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        bands = ceil_div(self.rows(self.node.outputs[0], sizes), _TILE_VALUES // self._columns)
        yield Launch.of(self._gather, tasks=bands * self._strips)

    def _gather(self, tasks: Tasks) -> None:
        frame, (table, indices), (output,) = self.frame, self.node.inputs, self.node.outputs
        height = _TILE_VALUES // self._columns
        for task in tasks():
            rows = Rows.span(task // self._strips * height, height, frame.length(output))
            columns = Columns.span(task % self._strips * self._columns, self._columns, self._width, mixed=True)
            found = rows._replace(indices=masked_load(frame[indices] + rows.indices, rows.live))
            frame.store(output, Tile(rows, columns), frame.load(table, Tile(found, columns)))


class AddAtKernel(_Strips):
    """Each row of the table belongs to one program, which takes the indices in order. So repeats need no care."""

    @property
    def _owners(self) -> int:
        return 8 * self.frame.target.processors

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        yield Launch.of(self._add, tasks=self._owners * self._strips * (self.rows(self.node.inputs[1], sizes) > 0))

    def _add(self, tasks: Tasks) -> None:
        frame, (table, indices, addends) = self.frame, self.node.inputs
        count = frame.length(indices)
        for task in tasks():
            columns = Columns.span(task % self._strips * self._columns, self._columns, self._width, mixed=True)
            for first in loop(0, count, _SCAN):
                rows = first + tl.arange(0, _SCAN)
                owners = masked_load(frame[indices] + rows, rows < count) % self._owners
                mine, last = owners.eq(task // self._strips) & (rows < count), Variable(-1)
                for _ in loop(0, tl.sum(mine.to(tl.int32), 0)):
                    last.value = row = tl.min(tl.where(mine & (rows > last.value), rows, count), 0)
                    source, target = (Tile(Rows.one(at), columns) for at in (row, tl.load(frame[indices] + row)))
                    frame.store(table, target, frame.load(table, target) + frame.load(addends, source))
                    tl.debug_barrier()  # The next turn may read this row from other threads.
