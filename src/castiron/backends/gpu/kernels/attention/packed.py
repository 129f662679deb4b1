"""Attention within packed samples, forward."""

from collections.abc import Iterator
from math import log

from castiron.backends.gpu.frame import Frame, Launch, Tasks, number
from castiron.backends.gpu.kernels.attention.heads import FORWARD, Blocking, Softmax
from castiron.backends.gpu.kernels.attention.samples import WithinSamples
from castiron.backends.gpu.source import tl
from castiron.ir.dims import Sizes
from castiron.primitives import SelfAttention


class PackedKernel(WithinSamples):
    def __init__(self, frame: Frame) -> None:
        (node,) = frame.kernel.nodes
        assert isinstance(node.op, SelfAttention)
        super().__init__(frame, node.op, node.inputs, node.outputs[1])

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        return self.turns(sizes, (self._attend, self.heads.blocking(FORWARD), 1))

    def _attend(self, tasks: Tasks, blocking: Blocking) -> None:
        frame, heads, (size, step, *_), (output, log_sums) = self.frame, self.heads, blocking, self.node.outputs
        for task in tasks():
            head, window = number(0) + task % number(1), (tl.num_programs(0) - 1 - task) // number(1)
            for block in self.blocks(window, size):
                queries = block.rows(block.position, size)
                softmax = Softmax(heads, heads.load(self.q, queries, head), size)
                for first, rows, causal in self.earlier_keys(block, size, step):
                    keys, values = (heads.load(name, rows, head // heads.group) for name in (self.k, self.v))
                    softmax.absorb(keys, values, causal, self.kept(head, queries, first, step))
                frame.store(output, heads.tile(queries, head), softmax.result(self.keep_scale))
                if log_sums in frame.kernel.writes:
                    logs = (softmax.peak.value + tl.log2(softmax.total.value)) * log(2)
                    tl.store(frame.row(log_sums, queries.indices) + head, logs[:, None], queries.live)
