"""The gradient of attention within packed samples.

One launch finds the queries' gradients and another the keys' and values'. Each computes the probabilities again,
which costs two more products than adding to the queries' atomically would, and gives the same bits every time.
"""

from collections.abc import Iterator

from castiron.backends.gpu.frame import Frame, Launch, Tasks, masked_load, number
from castiron.backends.gpu.instructions import LOG2_E
from castiron.backends.gpu.kernels.attention.heads import Blocking, Blockings, Causal
from castiron.backends.gpu.kernels.attention.samples import Block, WithinSamples
from castiron.backends.gpu.kernels.row_program import RowProgram
from castiron.backends.gpu.source import Value, Variable, ceil_div, loop, split, tl
from castiron.backends.gpu.tile import Rows
from castiron.ir.dims import Sizes
from castiron.primitives import SelfAttentionGradient

_QUERIES: Blockings = {
    128: Blocking(64, 64, 4, 3, 3),
    256: Blocking(128, 64, 8, 3),
    512: Blocking(64, 32, 8, 2),
    2048: Blocking(32, 32, 8, 1),
}
_KEYS: Blockings = {
    128: Blocking(64, 64, 4, 3),
    256: Blocking(128, 32, 8, 3),
    512: Blocking(32, 32, 8, 2),
    2048: Blocking(32, 16, 8, 1),
}


class BackwardKernel(WithinSamples):
    def __init__(self, frame: Frame) -> None:
        node, *self._ropes = frame.kernel.nodes
        assert isinstance(node.op, SelfAttentionGradient)
        self._incoming, self._result, self._log_sums, *inputs = node.inputs
        super().__init__(frame, node.op.forward, inputs, self._log_sums)
        # For each head and query, negated: its log sum in powers of two, and the mean of its probabilities' gradients.
        self._notes = frame.reserve("notes", (self.heads.count * frame.forms[self.q].shape[0], 2))

    def _notes_of(self, head: Value, rows: Rows) -> Value:
        return self.frame.row(self._notes, head * self.frame.length(self.q) + rows.indices) + tl.arange(0, 2)[None, :]

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        heads = self.heads
        return self.turns(
            sizes, (self._queries, heads.blocking(_QUERIES), 1), (self._keys, heads.blocking(_KEYS), heads.group)
        )

    def _slopes(
        self, scores: Value, pulls: Value, logs: Value, means: Value, causal: Causal, kept: Value | None
    ) -> tuple[Value, Value]:
        """The kept probabilities, and the scores' gradients. Both still lack dropout's scale."""
        probabilities = tl.exp2(tl.fma(causal.hide(self.frame.target, scores), self.heads.sharpness, logs))
        if kept is None:
            return probabilities, probabilities * (pulls + means)
        left = tl.where(kept, probabilities, 0.0)
        return left, tl.fma(left, pulls, probabilities * means)

    def _store(self, index: int, block: Block, size: int, head: Value, sums: Value, scale: float) -> None:
        name, tile = self.node.outputs[index], self.heads.tile(block.rows(block.position, size), head)
        program = RowProgram(self.frame, [node for node in self._ropes if node.inputs[0] == name], tile)
        program.give({name: sums * (scale * self.keep_scale)})
        program.store()

    def _queries(self, tasks: Tasks, blocking: Blocking) -> None:
        frame, heads, (size, step, *_) = self.frame, self.heads, blocking
        for task in tasks():
            head, window = number(0) + task % number(1), (tl.num_programs(0) - 1 - task) // number(1)
            for block in self.blocks(window, size):
                rows = block.rows(block.position, size)
                queries, incoming = (heads.load(name, rows, head) for name in (self.q, self._incoming))
                logs = masked_load(frame.row(self._log_sums, rows.indices) + head, rows.live) * -LOG2_E
                pull, result = (frame.load(name, heads.tile(rows, head)) for name in (self._incoming, self._result))
                means = tl.sum(pull * result, 1)[:, None] * (-1 / (self.keep_scale or 1))
                tl.store(self._notes_of(head, rows), tl.reshape(tl.join(logs, means), [size, 2]), rows.live)
                sums = Variable(tl.zeros([size, heads.padded], tl.float32))
                for first, others, causal in self.earlier_keys(block, size, step):
                    keys, values = (heads.load(name, others, head // heads.group) for name in (self.k, self.v))
                    scores, pulls = heads.dot(queries, tl.trans(keys)), heads.dot(incoming, tl.trans(values))
                    _, slopes = self._slopes(scores, pulls, logs, means, causal, self.kept(head, rows, first, step))
                    sums.value = heads.mix(slopes, keys, sums.value)
                self._store(0, block, size, head, sums.value, heads.scale)

    def _keys(self, tasks: Tasks, blocking: Blocking) -> None:
        """Its tiles are [keys, queries]. Queries that do not exist load as zeros, and so add nothing."""
        heads, (size, step, *_) = self.heads, blocking
        for task in tasks():
            kv_heads = number(1) // heads.group
            kv_head = number(0) // heads.group + task % kv_heads
            for block in self.blocks(task // kv_heads, size):
                held = block.rows(block.position, size)
                keys, values = (heads.load(name, held, kv_head) for name in (self.k, self.v))
                of_keys, of_values = (Variable(tl.zeros([size, heads.padded], tl.float32)) for _ in range(2))
                for head in loop(kv_head * heads.group, (kv_head + 1) * heads.group):
                    for index in loop(block.position // step, ceil_div(block.length, step)):
                        rows = block.rows(index * step, step)
                        causal = Causal.of(index * step, step, block.position, size, transposed=True)
                        queries, incoming = (heads.load(name, rows, head) for name in (self.q, self._incoming))
                        notes = masked_load(self._notes_of(head, rows), rows.live)
                        logs, means = (each[None, :] for each in split(notes))
                        scores, pulls = heads.dot(keys, tl.trans(queries)), heads.dot(values, tl.trans(incoming))
                        kept = self.kept(head, rows, block.position, size, transposed=True)
                        probabilities, slopes = self._slopes(scores, pulls, logs, means, causal, kept)
                        of_values.value = heads.mix(probabilities, incoming, of_values.value)
                        of_keys.value = heads.mix(slopes, queries, of_keys.value)
                self._store(1, block, size, kv_head, of_keys.value, heads.scale)
                self._store(2, block, size, kv_head, of_values.value, 1.0)
