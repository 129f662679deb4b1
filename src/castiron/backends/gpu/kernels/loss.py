"""Cross-entropy, its gradient, or both: then the second pass over a row finds it in the cache."""

from collections.abc import Iterator

from castiron.backends.gpu.frame import Frame, Launch, Tasks
from castiron.backends.gpu.instructions import LOG2_E
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.maths import NEVER, widen
from castiron.backends.gpu.source import Value, Variable, loop, power_of_two, tl
from castiron.backends.gpu.tile import Columns, Rows, Tile
from castiron.ir.dims import Sizes
from castiron.ir.dtypes import F32
from castiron.ir.graph import Node
from castiron.primitives import NO_TARGET, CrossEntropy

_BLOCK, _WARPS = 16384, 32  # So large that a processor has one row at a time, and all rows at work fit the cache.


def load_logits(frame: Frame, logits: str, tile: Tile) -> Value:
    values, inside = frame.load(logits, tile), tile.columns.inside(frame.forms[logits].width)
    return values if inside is None else tl.where(inside, values, NEVER)


class LossKernel(Skeleton):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self._logits, self._targets = self.node.inputs[:2]
        self._vocab = frame.forms[self._logits].width
        self._block = min(power_of_two(self._vocab), _BLOCK)

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        yield Launch.of(self._trace, tasks=self.rows(self._logits, sizes), warps=max(_WARPS * self._block // _BLOCK, 1))

    def _trace(self, tasks: Tasks) -> None:
        frame, last = self.frame, self.frame.kernel.nodes[-1]
        for row in tasks():
            target = tl.load(frame[self._targets] + row)
            measures = isinstance(self.node.op, CrossEntropy)
            log_sum = self._measure(row, target) if measures else tl.load(frame[last.inputs[2]] + row)
            if not isinstance(last.op, CrossEntropy):
                self._differentiate(last, row, target, log_sum)

    def _tiles(self, row: Value, backwards: bool = False) -> Iterator[Tile]:
        """Only the last block needs a mask."""
        whole, mixed = self._vocab // self._block, self.frame.forms[self._logits].dtype == F32
        partial = whole * self._block < self._vocab
        last = [Tile(Rows.one(row), Columns.span(whole * self._block, self._block, self._vocab, mixed=mixed))] * partial
        yield from last if backwards else ()
        for block in loop(0, whole) if whole else ():
            first = (whole - 1 - block if backwards else block) * self._block
            yield Tile(Rows.one(row), Columns.span(first, self._block, whole * self._block, mixed=mixed))
        yield from () if backwards else last

    def _measure(self, row: Value, target: Value) -> Value:
        """Each thread's run of logits has its own peak, so that the loop needs no exchange between threads."""
        frame, (losses, log_sums), dtype = self.frame, self.node.outputs, self.frame.forms[self._logits].dtype
        runs = max(dtype.nbytes(self._block) // 16, 1)
        chosen = tl.load(frame.row(self._logits, row) + tl.maximum(target, 0))  # Before any thread overwrites it.
        peaks, sums = Variable(tl.full([runs], NEVER, tl.float32)), Variable(tl.zeros([runs], tl.float32))
        for tile in self._tiles(row):
            logits = tl.reshape(load_logits(frame, self._logits, tile), [runs, self._block // runs])
            peak = tl.maximum(peaks.value, tl.max(logits, 1))
            fresh = tl.sum(tl.exp2((logits - peak[:, None]) * LOG2_E), 1)
            sums.value, peaks.value = sums.value * tl.exp2((peaks.value - peak) * LOG2_E) + fresh, peak
        peak = tl.max(peaks.value, 0)
        log_sum = peak + tl.log(tl.sum(sums.value * tl.exp2((peaks.value - peak) * LOG2_E), 0))
        tl.store(frame[losses] + row, log_sum - widen(frame.target, chosen, dtype))
        if log_sums in frame.kernel.writes:
            tl.store(frame[log_sums] + row, log_sum)
        return log_sum

    def _differentiate(self, node: Node, row: Value, target: Value, log_sum: Value) -> None:
        frame = self.frame
        scale = tl.where(target.eq(NO_TARGET), 0.0, tl.load(frame[node.inputs[3]]))
        for tile in self._tiles(row, backwards=True):  # From the end, which was read last.
            likelihoods = tl.exp2((frame.load(self._logits, tile, eviction_policy="evict_first") - log_sum) * LOG2_E)
            errors = tl.where(tile.columns.indices.eq(target), likelihoods - 1.0, likelihoods)
            frame.store(node.outputs[0], tile, errors * scale)
