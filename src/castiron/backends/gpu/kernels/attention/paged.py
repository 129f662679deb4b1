"""Attention over the paged cache. In a prompt, a program takes a block of one head's queries."""

from collections.abc import Iterator

from castiron.backends.gpu.frame import Frame, Launch, Tasks, masked_load
from castiron.backends.gpu.kernels.attention.cache import Cache
from castiron.backends.gpu.kernels.attention.decode import Decoder
from castiron.backends.gpu.kernels.attention.heads import FORWARD, Blocking, Blockings, Causal, Softmax
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.source import Value, Variable, ceil_div, loop, tl, when
from castiron.backends.gpu.tile import Rows
from castiron.ir.dims import Sizes

_PREFILL: Blockings = FORWARD | {128: Blocking(128, 64, 8, 5, 2)}  # Looking up a page takes half of the stages.
_SEARCH = 128


class PagedKernel(Skeleton):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self._cache = Cache(frame)
        self._decoder = Decoder(self._cache)

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        cache = self._cache
        tokens, sequences = self.rows(cache.q, sizes), self.rows(cache.first_rows, sizes)
        if tokens > 2 * sequences:
            blocking = cache.heads.blocking(_PREFILL)
            yield Launch(blocking.code(self._attend), ((tokens // blocking.held + sequences) * cache.heads.count,))
        elif tokens:
            yield self._decoder.launch(tokens)

    def _find(self, block: Value, size: int) -> tuple[Value, Value]:
        """A block's first row, and its sequence's end. Sequence s numbers its blocks from its first row // size + s."""
        frame, begun = self.frame, Variable(0)
        first_rows, sequences = frame[self._cache.first_rows], frame.length(self._cache.first_rows)
        for first in loop(0, sequences, _SEARCH):
            indices = first + tl.arange(0, _SEARCH)
            numbers = masked_load(first_rows + indices, indices < sequences) // size + indices
            begun.value += tl.sum(((numbers <= block) & (indices < sequences)).to(tl.int32), 0)
        start = tl.load(first_rows + begun.value - 1)
        end = tl.load(first_rows + begun.value, begun.value < sequences, other=frame.length(self._cache.q))
        return start + (block - start // size - begun.value + 1) * size, end

    def _attend(self, tasks: Tasks, blocking: Blocking) -> None:
        cache, heads, (size, step, *_) = self._cache, self._cache.heads, blocking
        for task in tasks():
            head, block = task % heads.count, (tl.num_programs(0) - 1 - task) // heads.count  # The longest first.
            top, end = self._find(block, size)
            with when(top < end):
                position, pages = cache.place(top)
                rows, stop = Rows.span(top, size, end), position + tl.minimum(end - top, size)
                softmax = Softmax(heads, heads.load(cache.q, rows, head), size)
                for first in (index * step for index in loop(0, ceil_div(stop, step))):
                    keys, values = cache.load(cache.slots(pages, head // heads.group, first, step, stop))
                    softmax.absorb(keys, values, Causal.of(position, size, first, step))
                self.frame.store(cache.output, heads.tile(rows, head), softmax.result())
