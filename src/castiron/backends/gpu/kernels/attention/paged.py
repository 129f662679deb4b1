"""Attention over the paged cache. In a prompt, a program takes a block of one head's queries."""

from collections.abc import Iterator

from castiron.backends.gpu.frame import Frame, Launch, Tasks
from castiron.backends.gpu.kernels.attention.cache import Cache
from castiron.backends.gpu.kernels.attention.decode import Decoder
from castiron.backends.gpu.kernels.attention.heads import FORWARD, Blocking, Blockings, Sight, Softmax
from castiron.backends.gpu.kernels.attention.sequences import bounds_of, sequence_of
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.source import ceil_div, loop, tl, when
from castiron.backends.gpu.tile import Rows
from castiron.ir.dims import Sizes

_PREFILL: Blockings = {**FORWARD, 128: Blocking(128, 64, 8, 5, 2)}  # Looking up a page takes half of the stages.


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

    def _attend(self, tasks: Tasks, blocking: Blocking) -> None:
        cache, heads, (size, step, *_) = self._cache, self._cache.heads, blocking
        for task in tasks():
            head, block = task % heads.count, (tl.num_programs(0) - 1 - task) // heads.count  # The longest first.
            index = sequence_of(self.frame, cache.first_rows, block, size)
            start, end = bounds_of(self.frame, cache.first_rows, index, self.frame.length(cache.q))
            top = start + (block - start // size - index) * size
            with when(top < end):
                position, pages = cache.place(top)
                rows, stop = Rows.span(top, size, end), position + tl.minimum(end - top, size)
                softmax = Softmax(heads, heads.load(cache.q, rows, head), size)
                for first in (index * step for index in loop(cache.first_step(position, step), ceil_div(stop, step))):
                    keys, values = cache.load(cache.slots(pages, head // heads.group, first, step, stop))
                    softmax.absorb(keys, values, Sight.of(position - first, (size, step), cache.band))
                self.frame.store(cache.output, heads.tile(rows, head), softmax.result())
