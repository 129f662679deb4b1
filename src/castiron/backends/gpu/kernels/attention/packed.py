"""Attention without a cache, forward."""

from collections.abc import Iterator

from castiron.backends.gpu.frame import Frame, Launch, Tasks
from castiron.backends.gpu.kernels.attention.heads import FORWARD, Blocking, Softmax
from castiron.backends.gpu.kernels.attention.lone import LoneQueries
from castiron.backends.gpu.kernels.attention.sequences import Deal
from castiron.backends.gpu.kernels.attention.uncached import Scores, Uncached
from castiron.backends.gpu.kernels.skeleton import size_of
from castiron.backends.gpu.source import tl
from castiron.ir.dims import Sizes
from castiron.primitives import SelfAttention

_ROOMY = {(16, 256): Blocking(128, 64, 8, 2), (32, 64): Blocking(64, 32, 4, 1), (32, 128): Blocking(64, 32, 4, 1)}


class PackedKernel(Uncached):
    def __init__(self, frame: Frame) -> None:
        (node,) = frame.kernel.nodes
        assert isinstance(node.op, SelfAttention)
        super().__init__(frame, node.op, node.inputs, node.outputs[1])
        is_batch = self.names.keys().isdisjoint({"positions", "query_starts"})
        self._lone = LoneQueries(self) if is_batch and not self.op.draw else None

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        if self._lone and size_of(self.frame.forms[self.q].shape[2], sizes) == 1:
            return self._lone.launches(sizes)
        return self.launch(sizes, self._attend, self.heads.blocking(FORWARD, _ROOMY))

    def _attend(self, tasks: Tasks, blocking: Blocking, deal: Deal, unit: int) -> None:
        heads, (size, step, *_) = self.heads, blocking
        for task in tasks():
            head, window = self.places.locate(deal, task)
            for block in self.places.blocks(deal, window):
                rows, key = block.queries.rows(block.position, size), self.key(block)
                softmax = Softmax(heads, queries := heads.load(self.q, rows, head), size)
                for first in self.others(block, deal, step):
                    tile, others = (
                        Scores(block, head, block.position, first, (size, step)),
                        block.keys.rows(first, step),
                    )
                    keys, values = (heads.load(name, others, head // heads.group) for name in (self.k, self.v))
                    kept = self.kept(tile, key)
                    softmax.weigh(self.scores(tile, heads.dot(queries, tl.trans(keys)), unit), values, kept)
                self.finish(rows, head, softmax.result(self.keep_scale), softmax.logs())
