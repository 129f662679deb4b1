"""The gradient of attention within packed samples.

One launch finds the queries' gradients and another the keys' and values'. Each computes the probabilities again,
which costs two more products than adding to the queries' atomically would, and gives the same bits every time.
"""

from collections.abc import Callable, Iterator, Sequence

from castiron.backends.gpu.frame import Frame, Launch, Tasks, masked_load, number
from castiron.backends.gpu.instructions import LOG2_E
from castiron.backends.gpu.kernels.attention.heads import Blocking, Blockings, Causal
from castiron.backends.gpu.kernels.attention.samples import Block, WithinSamples
from castiron.backends.gpu.kernels.row_program import RowProgram
from castiron.backends.gpu.kernels.rows import ColumnSums
from castiron.backends.gpu.source import Value, Variable, ceil_div, loop, split, tl
from castiron.backends.gpu.tile import Rows
from castiron.ir.dims import Sizes
from castiron.ir.graph import Node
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
        node, *epilogue = frame.kernel.nodes
        assert isinstance(node.op, SelfAttentionGradient)
        self._incoming, self._result, self._log_sums, *inputs = node.inputs
        super().__init__(frame, node.op.forward, inputs, self._log_sums)
        # For each head and query, negated: its log sum in powers of two, and the mean of its probabilities' gradients.
        self._notes = frame.reserve("notes", (self.heads.count * frame.forms[self.q].shape[0], 2))
        self._epilogues = [_following(name, epilogue) for name in node.outputs]
        self._query_blocking, self._key_blocking = self.heads.blocking(_QUERIES), self.heads.blocking(_KEYS)
        smallest = min(self._query_blocking.held, self._key_blocking.held)
        self._sums = ColumnSums(frame, epilogue, ceil_div(frame.bound(frame.forms[self.q].shape[0]), smallest))

    def _notes_of(self, head: Value, rows: Rows) -> Value:
        return self.frame.row(self._notes, head * self.frame.length(self.q) + rows.indices) + tl.arange(0, 2)[None, :]

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        queries, keys = self._query_blocking, self._key_blocking
        yield from self.turns(sizes, (self._queries, queries, 1), (self._keys, keys, self.heads.group))
        sides = (queries if node in self._epilogues[0] else keys for node in self._sums.nodes)
        yield from self._sums.launches([ceil_div(self.rows(self.q, sizes), each.held) for each in sides])

    def _writer(self, index: int, window: Value, head: Value, scale: float) -> Callable[[Rows, Value], None]:
        """Stores blocks of one of the gradients, and sums them down the columns if a bias needs that."""
        summed = [node for node in self._sums.nodes if node in self._epilogues[index]]
        for node in summed:
            self._sums.clear(node, window, self.heads.tile(Rows.one(0), head).columns)

        def write(rows: Rows, gradient: Value) -> None:
            program = RowProgram(self.frame, self._epilogues[index], tile := self.heads.tile(rows, head))
            program.give({self.node.outputs[index]: gradient * (scale * self.keep_scale)})
            program.store()
            for node in summed:
                self._sums.add(node, window, tile.columns, program.terms(node))

        return write

    def _slopes(
        self, scores: Value, pulls: Value, logs: Value, means: Value, causal: Causal, kept: Value | None
    ) -> tuple[Value, Value]:
        """The kept probabilities, and the scores' gradients. Both still lack dropout's scale."""
        probabilities = tl.exp2(tl.fma(causal.hide(self.frame.target, scores), self.heads.sharpness, logs))
        if kept is None:
            return probabilities, probabilities * (pulls + means)
        left = tl.where(kept, probabilities, 0.0)
        return left, tl.fma(left, pulls, probabilities * means)

    def _queries(self, tasks: Tasks, blocking: Blocking) -> None:
        for task in tasks():
            head, window = number(0) + task % number(1), (tl.num_programs(0) - 1 - task) // number(1)
            write = self._writer(0, window, head, self.heads.scale)
            for block in self.blocks(window, blocking.held):
                rows = block.rows(block.position, blocking.held)
                write(rows, self._of_queries(block, rows, head, blocking.streamed))

    def _of_queries(self, block: Block, rows: Rows, head: Value, step: int) -> Value:
        frame, heads = self.frame, self.heads
        queries, incoming = (heads.load(name, rows, head) for name in (self.q, self._incoming))
        logs = masked_load(frame.row(self._log_sums, rows.indices) + head, rows.live) * -LOG2_E
        pull, result = (frame.load(name, heads.tile(rows, head)) for name in (self._incoming, self._result))
        means = tl.sum(pull * result, 1)[:, None] * (-1 / (self.keep_scale or 1))
        tl.store(self._notes_of(head, rows), tl.reshape(tl.join(logs, means), [rows.size, 2]), rows.live)
        sums = Variable(tl.zeros([rows.size, heads.padded], tl.float32))
        for first, others, causal in self.earlier_keys(block, rows.size, step):
            keys, values = (heads.load(name, others, head // heads.group) for name in (self.k, self.v))
            scores, pulls = heads.dot(queries, tl.trans(keys)), heads.dot(incoming, tl.trans(values))
            _, slopes = self._slopes(scores, pulls, logs, means, causal, self.kept(head, rows, first, step))
            sums.value = heads.mix(slopes, keys, sums.value)
        return sums.value

    def _keys(self, tasks: Tasks, blocking: Blocking) -> None:
        for task in tasks():
            kv_heads = number(1) // self.heads.group
            kv_head, window = number(0) // self.heads.group + task % kv_heads, task // kv_heads
            writers = self._writer(1, window, kv_head, self.heads.scale), self._writer(2, window, kv_head, 1.0)
            for block in self.blocks(window, blocking.held):
                rows = block.rows(block.position, blocking.held)
                gradients = self._of_keys_and_values(block, rows, kv_head, blocking.streamed)
                for write, gradient in zip(writers, gradients, strict=True):
                    write(rows, gradient)

    def _of_keys_and_values(self, block: Block, held: Rows, kv_head: Value, step: int) -> tuple[Value, Value]:
        """Its tiles are [keys, queries]. Queries that do not exist load as zeros, and so add nothing."""
        heads = self.heads
        keys, values = (heads.load(name, held, kv_head) for name in (self.k, self.v))
        of_keys, of_values = (Variable(tl.zeros([held.size, heads.padded], tl.float32)) for _ in range(2))
        for head in loop(kv_head * heads.group, (kv_head + 1) * heads.group):
            for index in loop(block.position // step, ceil_div(block.length, step)):
                rows = block.rows(index * step, step)
                causal = Causal.of(index * step, step, block.position, held.size, transposed=True)
                queries, incoming = (heads.load(name, rows, head) for name in (self.q, self._incoming))
                logs, means = (each[None, :] for each in split(masked_load(self._notes_of(head, rows), rows.live)))
                scores, pulls = heads.dot(keys, tl.trans(queries)), heads.dot(values, tl.trans(incoming))
                kept = self.kept(head, rows, block.position, held.size, transposed=True)
                probabilities, slopes = self._slopes(scores, pulls, logs, means, causal, kept)
                of_values.value = heads.mix(probabilities, incoming, of_values.value)
                of_keys.value = heads.mix(slopes, queries, of_keys.value)
        return of_keys.value, of_values.value


def _following(name: str, nodes: Sequence[Node]) -> list[Node]:
    """Those that read a buffer, or what is made from it."""
    found, names = [], {name}
    for node in nodes:
        if names.intersection(node.inputs):
            found.append(node)
            names.update(node.outputs)
    return found
