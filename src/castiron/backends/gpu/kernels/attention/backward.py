"""The gradient of attention without a cache.

One launch finds the queries' gradients and another the keys' and values'. Each computes the probabilities again,
which costs two more products than adding to the queries' atomically would, and gives the same bits every time.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from castiron.backends.gpu.frame import Frame, Launch, Tasks, masked_load
from castiron.backends.gpu.instructions import LOG2_E
from castiron.backends.gpu.kernels.attention.heads import Blocking, Blockings
from castiron.backends.gpu.kernels.attention.sequences import Block, Deal
from castiron.backends.gpu.kernels.attention.uncached import Scores, Uncached
from castiron.backends.gpu.kernels.row_program import RowProgram
from castiron.backends.gpu.kernels.rows import ColumnSums
from castiron.backends.gpu.maths import narrow
from castiron.backends.gpu.source import Value, Variable, ceil_div, loop, split, tl
from castiron.backends.gpu.tile import Rows
from castiron.ir.dims import Sizes
from castiron.ir.graph import Node
from castiron.primitives import LOWEST, SelfAttentionGradient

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
_ROOMY_QUERIES = {
    (16, 256): Blocking(128, 32, 8, 2),
    (32, 64): Blocking(64, 64, 4, 1),
    (32, 128): Blocking(64, 32, 4, 1),
}
_ROOMY_KEYS = {
    (16, 128): Blocking(64, 64, 4, 2, 2),
    (16, 256): Blocking(64, 64, 8, 2),
    (32, 64): Blocking(64, 32, 4, 1),
    (32, 128): Blocking(64, 16, 4, 1),
}
# Dropout takes registers.
_ROOMY_DRAWING_KEYS = _ROOMY_KEYS | {(16, 128): Blocking(128, 64, 8, 3), (16, 256): Blocking(64, 32, 8, 3)}


class BackwardKernel(Uncached):
    def __init__(self, frame: Frame) -> None:
        node, *epilogue = frame.kernel.nodes
        assert isinstance(node.op, SelfAttentionGradient)
        self._incoming, self._result, self._log_sums, *inputs = node.inputs
        super().__init__(frame, node.op.forward, inputs, self._log_sums)
        self._gradient, self._gain = node.op, self.keep_scale or 1.0  # With nothing kept, the log sums still count.
        # For each head and query, negated: its log sum in powers of two, and the mean of its probabilities' gradients.
        self._notes = frame.reserve("notes", (reduce(operator.mul, frame.forms[self._log_sums].shape), 2))
        self._epilogues = [_following(name, epilogue) for name in node.outputs]
        self._query_blocking = self.heads.blocking(_QUERIES, _ROOMY_QUERIES)
        self._key_blocking = self.heads.blocking(_KEYS, _ROOMY_DRAWING_KEYS if self.op.draw else _ROOMY_KEYS)
        smallest = min(self._query_blocking.held, self._key_blocking.held)
        self._sums = ColumnSums(frame, epilogue, ceil_div(frame.forms[self.q].shape[0], smallest))

    def _notes_of(self, head: Value, rows: Rows) -> Value:
        first = (head if rows.batch is None else rows.batch * self.heads.count + head) * self.frame.length(self.q, -2)
        return self.frame.row(self._notes, first + rows.indices) + tl.arange(0, 2)[None, :]

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        queries, keys = self._query_blocking, self._key_blocking
        yield from self.launch(sizes, self._queries, queries)
        yield from self.launch(sizes, self._keys, keys, of_keys=True)
        sides = (queries if node in self._epilogues[0] else keys for node in self._sums.nodes)
        yield from self._sums.launches([ceil_div(self.rows(self.q, sizes), each.held) for each in sides])

    def _writer(self, index: int, window: Value, head: Value, scale: float) -> Callable[[Rows, Value], None]:
        """Stores blocks of one of the gradients, and sums them down the columns if a bias needs that."""
        summed = [node for node in self._sums.nodes if node in self._epilogues[index]]
        for node in summed:
            self._sums.clear(node, window, self.heads.tile(Rows.one(0), head).columns)

        def write(rows: Rows, gradient: Value) -> None:
            program = RowProgram(self.frame, self._epilogues[index], tile := self.heads.tile(rows, head))
            program.give({self.node.outputs[index]: gradient * (scale * self._gain)})
            program.store()
            for node in summed:
                self._sums.add(node, window, tile.columns, program.terms(node))

        return write

    def _slopes(
        self, scores: Value, pulls: Value, logs: Value, means: Value, kept: Value | None
    ) -> tuple[Value, Value]:
        """The kept probabilities, and the scores' gradients. Both still lack dropout's scale."""
        exponents = tl.fma(scores, self.heads.sharpness, logs)
        # Beside a vast bias, a log sum is too coarse to be trusted.
        probabilities = tl.exp2(tl.minimum(exponents, 0.0) if self.op.adjusted else exponents)
        if kept is None:
            return probabilities, probabilities * (pulls + means)
        left = tl.where(kept, probabilities, 0.0)
        return left, tl.fma(left, pulls, probabilities * means)

    def _queries(self, tasks: Tasks, blocking: Blocking, deal: Deal, unit: int) -> None:
        for task in tasks():
            head, window = self.places.locate(deal, task)
            write = self._writer(0, window, head, self.op.scale)
            for block in self.places.blocks(deal, window):
                rows = block.queries.rows(block.position, deal.size)
                write(rows, self._of_queries(block, deal, rows, head, blocking.streamed, unit))

    def _take_notes(self, rows: Rows, head: Value) -> tuple[Value, Value]:
        frame, heads = self.frame, self.heads
        logs = tl.maximum(masked_load(heads.note(self._log_sums, rows, head), rows.live), LOWEST) * -LOG2_E
        pull, result = (frame.load(name, heads.tile(rows, head)) for name in (self._incoming, self._result))
        means = tl.sum(pull * result, 1)[:, None]
        if self._gradient.from_log_sums:
            means -= masked_load(heads.note(self.node.inputs[-1], rows, head), rows.live)
        means *= -1 / self._gain
        tl.store(self._notes_of(head, rows), tl.reshape(tl.join(logs, means), [rows.size, 2]), rows.live)
        return logs, means

    def _of_queries(self, block: Block, deal: Deal, rows: Rows, head: Value, step: int, unit: int) -> Value:
        frame, heads, key = self.frame, self.heads, self.key(block)
        queries, incoming = (heads.load(name, rows, head) for name in (self.q, self._incoming))
        logs, means = self._take_notes(rows, head)
        sums = Variable(tl.zeros([rows.size, heads.padded], tl.float32))
        for first in self.others(block, deal, step):
            tile, others = Scores(block, head, block.position, first, (rows.size, step)), block.keys.rows(first, step)
            keys, values = (heads.load(name, others, head // heads.group) for name in (self.k, self.v))
            kept = self.kept(tile, key)
            products, pulls = heads.dot(queries, tl.trans(keys)), heads.dot(incoming, tl.trans(values))
            _, slopes = self._slopes(self.scores(tile, products, unit), pulls, logs, means, kept)
            sums.value = heads.mix(slopes, keys, sums.value)
            for name in self.node.outputs[3:]:
                addresses, inside = self.in_mask(name, tile, unit)
                tl.store(addresses, narrow(frame.target, slopes * self._gain, frame.forms[name].dtype), inside)
        return sums.value

    def _keys(self, tasks: Tasks, blocking: Blocking, deal: Deal, unit: int) -> None:
        for task in tasks():
            kv_head, window = self.places.locate(deal, task)
            writers = self._writer(1, window, kv_head, self.op.scale), self._writer(2, window, kv_head, 1.0)
            for block in self.places.blocks(deal, window):
                rows = block.keys.rows(block.position, deal.size)
                gradients = self._of_keys_and_values(block, deal, rows, kv_head, blocking.streamed, unit)
                for write, gradient in zip(writers, gradients, strict=True):
                    write(rows, gradient)

    def _of_keys_and_values(
        self, block: Block, deal: Deal, held: Rows, kv_head: Value, step: int, unit: int
    ) -> tuple[Value, Value]:
        """Its tiles are [keys, queries]. Queries that do not exist load as zeros, and so add nothing."""
        heads, key = self.heads, self.key(block)
        keys, values = (heads.load(name, held, kv_head) for name in (self.k, self.v))
        of_keys, of_values = (Variable(tl.zeros([held.size, heads.padded], tl.float32)) for _ in range(2))
        for head in loop(kv_head * heads.group, (kv_head + 1) * heads.group):
            for first in self.others(block, deal, step):
                tile = Scores(block, head, first, block.position, (step, held.size), transposed=True)
                rows = block.queries.rows(first, step)
                queries, incoming = (heads.load(name, rows, head) for name in (self.q, self._incoming))
                logs, means = (each[None, :] for each in split(masked_load(self._notes_of(head, rows), rows.live)))
                kept = self.kept(tile, key)
                products, pulls = heads.dot(keys, tl.trans(queries)), heads.dot(values, tl.trans(incoming))
                probabilities, slopes = self._slopes(self.scores(tile, products, unit), pulls, logs, means, kept)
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
