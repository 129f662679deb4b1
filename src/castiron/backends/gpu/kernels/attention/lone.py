"""A caller's attention with one query for each head, as in decoding. Any split keys merge in a second launch."""

from collections.abc import Iterator

from castiron.backends.gpu.frame import Launch, Tasks, number
from castiron.backends.gpu.kernels.attention.heads import Blocking, Softmax
from castiron.backends.gpu.kernels.attention.partials import UNSPLIT, Partials
from castiron.backends.gpu.kernels.attention.sequences import Block, Span
from castiron.backends.gpu.kernels.attention.uncached import Scores, Uncached
from castiron.backends.gpu.source import Value, ceil_div, loop, tl, when
from castiron.backends.gpu.tile import Rows
from castiron.ir.dims import Sizes


class LoneQueries:
    def __init__(self, kernel: Uncached) -> None:
        self._kernel, self._frame, self._heads = kernel, kernel.frame, kernel.heads
        self._partials, self._kv_heads = Partials(kernel.heads), kernel.heads.count // kernel.heads.group

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        pairs = self._kernel.rows(self._kernel.q, sizes) * self._kv_heads
        spans = self._partials.spans(pairs)
        yield Launch(self._heads.blocking(UNSPLIT).code(self._attend), (pairs * spans,), (spans,))
        yield Launch.of(self._merge, tasks=pairs * (spans > 1), numbers=(spans,))

    def _place(self, pair: Value, members: Rows) -> tuple[Rows, Value]:
        """The members' rows, and their heads. Those that do not exist stand at the last."""
        head = pair % self._kv_heads * self._heads.group + tl.minimum(members.indices, self._heads.group - 1)
        return members._replace(indices=members.indices * 0, batch=pair // self._kv_heads), head

    def _attend(self, tasks: Tasks, blocking: Blocking) -> None:
        kernel, heads, spans, step = self._kernel, self._heads, number(0), blocking.streamed
        for task in tasks():
            pair, members, before = task // spans, self._partials.members(blocking.held), kernel.op.band.before
            rows, head = self._place(pair, members)
            block = Block(Span(rows.batch, 0, 1), Span(rows.batch, 0, self._frame.length(kernel.k, 2)), 0, task * 0)
            softmax = Softmax(heads, queries := heads.load(kernel.q, rows, head), members.size)
            first = task * 0 if before is None else tl.maximum(block.shift - before, 0) // step
            share = self._partials.share(block.keys.length - first * step, spans, step)
            start = first + task % spans * share
            for index in loop(start, tl.minimum(start + share, ceil_div(block.keys.length, step))):
                tile, others = (
                    Scores(block, head, block.position, index * step, (1, step)),
                    block.keys.rows(index * step, step),
                )
                keys, values = (heads.load(name, others, pair % self._kv_heads) for name in (kernel.k, kernel.v))
                softmax.weigh(kernel.scores(tile, heads.dot(queries, tl.trans(keys)), 1), values)
            with when(spans > 1):
                self._partials.leave(task, members, softmax)
            with when(spans.eq(1)):
                kernel.finish(rows, head, softmax.result(), softmax.logs())

    def _merge(self, tasks: Tasks) -> None:
        for pair in tasks():
            merged = self._partials.merge(pair * number(0), number(0), members := self._partials.members())
            self._kernel.finish(*self._place(pair, members), *merged)
