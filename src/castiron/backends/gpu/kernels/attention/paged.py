"""Attention over the paged cache: a block of queries to a program, or in decode a span of one token's keys."""

from collections.abc import Iterator

from castiron.backends.gpu.frame import Frame, Launch, Tasks, masked_load, number
from castiron.backends.gpu.kernels.attention.heads import FORWARD, Blocking, Blockings, Causal, Heads, Softmax
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.maths import NEVER, await_earlier
from castiron.backends.gpu.source import Value, Variable, both, ceil_div, loop, power_of_two, tl, when
from castiron.backends.gpu.tile import Rows
from castiron.ir.buffers import Role
from castiron.ir.dims import Sizes, fixed
from castiron.ir.dtypes import I32
from castiron.primitives import PAGE_TOKENS, Attention

PREFILL: Blockings = FORWARD | {128: Blocking(128, 64, 8, 5, 2)}
DECODE: Blockings = {128: Blocking(16, 128, 4, 3), 256: Blocking(16, 64, 4, 3), 2048: Blocking(16, 32, 4, 1)}
EARLY = True
MOST_SPANS, SHORTEST_SPAN, DECODE_PROGRAMS = 32, 128, 2
_SEARCH = 128


class PagedKernel(Skeleton):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        assert isinstance(self.node.op, Attention)
        self._q, self._keys, self._values, self._positions, self._seats, self._pages, self._firsts = self.node.inputs
        cache = frame.forms[self._keys]
        self._kv_heads, count = fixed(cache.shape[0]), frame.forms[self._q].width // cache.width
        self._heads = Heads(frame, cache.width, count, count // self._kv_heads, cache.dtype, self.node.op.scale)
        self._group = power_of_two(self._heads.group)
        self._most_spans = max(min(MOST_SPANS, 16384 // (self._group * self._heads.padded)), 1)
        # Keys are only split while there are fewer programs than this.
        self._programs = DECODE_PROGRAMS * frame.target.processors
        self._partials = frame.reserve("partials", (self._programs * self._group, self._heads.padded))
        self._weights = frame.reserve("weights", (self._programs * self._group, 2))
        self._tickets = frame.reserve("tickets", (self._programs,), I32)
        frame.scratch[self._tickets] = Role.STATE  # They start at zero, and each launch leaves them so.

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        tokens, sequences = self.rows(self._q, sizes), self.rows(self._firsts, sizes)
        if tokens > 2 * sequences:
            blocking = self._heads.blocking(PREFILL)
            tasks = (tokens // blocking.held + sequences) * self._heads.count
            yield Launch.of(self._prefill, blocking, tasks=tasks, **blocking.options)
        elif tokens:
            blocking, pairs = self._heads.blocking(DECODE), tokens * self._kv_heads
            spans = min(max(self._programs // pairs, 1), self._most_spans)
            options = dict(**blocking.options, early=True)
            yield Launch.of(self._decode, blocking, tasks=pairs * spans, numbers=(spans,), **options)

    def _slots(self, pages: Value, kv_head: Value, first: Value, count: int, stop: Value) -> Rows:
        """Slots from position `stop` on may hold anything, and are not read."""
        positions = (first + tl.arange(0, count))[:, None]
        if count <= PAGE_TOKENS:
            page = tl.load(pages + first // PAGE_TOKENS, first < stop)
        else:
            page = masked_load(pages + positions // PAGE_TOKENS, positions < stop)
        slots = kv_head.to(tl.int64) * self.frame.length(self._keys, 1) + (page * PAGE_TOKENS + positions % PAGE_TOKENS)
        return Rows(slots, count, positions < stop)

    def _cached(self, slots: Rows) -> tuple[Value, Value]:
        return self._heads.load(self._keys, slots), self._heads.load(self._values, slots)

    def _find(self, block: Value, size: int) -> tuple[Value, Value]:
        """The rows of a block of queries. Sequence s numbers its blocks from (its first row // size + s) on."""
        frame, begun = self.frame, Variable(0)
        sequences = frame.length(self._firsts)
        for first in loop(0, sequences, _SEARCH):
            indices = first + tl.arange(0, _SEARCH)
            numbers = masked_load(frame[self._firsts] + indices, indices < sequences) // size + indices
            begun.value += tl.sum(((numbers <= block) & (indices < sequences)).to(tl.int32), 0)
        start = tl.load(frame[self._firsts] + begun.value - 1)
        end = tl.load(frame[self._firsts] + begun.value, begun.value < sequences, other=frame.length(self._q))
        return start + (block - start // size - begun.value + 1) * size, end

    def _prefill(self, tasks: Tasks, blocking: Blocking) -> None:
        frame, heads, (size, step, *_) = self.frame, self._heads, blocking
        for task in tasks():
            head, block = task % heads.count, (tl.num_programs(0) - 1 - task) // heads.count  # The longest first.
            top, end = self._find(block, size)
            with when(top < end):
                position, seat = (tl.load(frame[name] + top) for name in (self._positions, self._seats))
                rows, stop = Rows.span(top, size, end), position + tl.minimum(end - top, size)
                softmax, pages = Softmax(heads, heads.load(self._q, rows, head), size), frame.row(self._pages, seat)
                for key in (index * step for index in loop(0, ceil_div(stop, step))):
                    cached = self._cached(self._slots(pages, head // heads.group, key, step, stop))
                    softmax.absorb(*cached, Causal.of(position, size, key, step))
                frame.store(self.node.outputs[0], heads.tile(rows, head), softmax.result())

    def _decode(self, tasks: Tasks, blocking: Blocking) -> None:
        """The rows of a tile are the query heads of one group. The last span to end merges them all."""
        frame, heads, spans, step = self.frame, self._heads, number(0), blocking.streamed
        size = max(self._group, blocking.held)
        for task in tasks():
            pair, span = task // spans, task % spans
            token, kv_head = pair // self._kv_heads, pair % self._kv_heads
            length, seat = tl.load(frame[self._positions] + token) + 1, tl.load(frame[self._seats] + token)
            share = ceil_div(tl.maximum(ceil_div(length, spans), SHORTEST_SPAN), step)  # In steps.
            used, pages = ceil_div(length, share * step), frame.row(self._pages, seat)
            start = span * share * step
            slots, positions = self._slots(pages, kv_head, start, step, length), (start + tl.arange(0, step))[:, None]
            # What earlier steps cached is asked for while this step's keys are still being made.
            old = positions < length - 1 - (frame.length(self._q) - frame.length(self._firsts))
            early = self._cached(slots._replace(live=old)) if EARLY else ()
            await_earlier(frame.target)
            with when(span < used):
                members = Rows.span(0, size, heads.group)
                rows, head = members._replace(indices=token), kv_head * heads.group + members.indices
                softmax, lanes = Softmax(heads, heads.load(self._q, rows, head), size), tl.arange(0, step)[None, :]
                late = self._cached(slots._replace(live=both(slots.live, old.eq(False))) if EARLY else slots)
                keys, values = (tl.where(old, *pair) for pair in zip(early, late, strict=True)) if EARLY else late
                softmax.absorb(keys, values, Causal(None, length - 1 - start, lanes))
                for index in loop(span * share + 1, tl.minimum((span + 1) * share, ceil_div(length, step))):
                    cached = self._cached(self._slots(pages, kv_head, index * step, step, length))
                    softmax.absorb(*cached, Causal(None, length - 1 - index * step, lanes))
                with when(used.eq(1)):
                    frame.store(self.node.outputs[0], heads.tile(rows, head), softmax.result())
                with when(used > 1):
                    self._leave(task * self._group + members.indices, members, softmax)
                    with when(tl.atomic_add(frame[self._tickets] + pair, 1, sem="acq_rel").eq(used - 1)):
                        tl.store(frame[self._tickets] + pair, 0)
                        self._merge(pair * spans, used, token, kv_head)

    def _leave(self, places: Value, members: Rows, softmax: Softmax) -> None:
        frame, lanes = self.frame, tl.arange(0, self._heads.padded)[None, :]
        tl.store(frame.row(self._partials, places) + lanes, softmax.mixed.value, mask=members.live)
        for index, each in enumerate((softmax.peak, softmax.total)):
            tl.store(frame.row(self._weights, places) + index, each.value[:, None], mask=members.live)
        tl.debug_barrier()  # One thread takes the ticket for all.

    def _merge(self, first: Value, used: Value, token: Value, kv_head: Value) -> None:
        frame, heads, members = self.frame, self._heads, Rows.span(0, self._group, self._heads.group)
        spans = tl.arange(0, self._most_spans)[:, None, None]
        places = (first + spans) * self._group + members.indices[None, :, :]  # [spans, group, 1]
        live = (spans < used) & (members.indices[None, :, :] < heads.group)

        def load(addresses: Value, other: float) -> Value:
            return tl.load(addresses, live, other=other, cache_modifier=".cg")

        peaks, totals = load(frame.row(self._weights, places), NEVER), load(frame.row(self._weights, places) + 1, 1.0)
        mixed = load(frame.row(self._partials, places) + tl.arange(0, heads.padded)[None, None, :], 0.0)
        fades = tl.exp2(peaks - tl.max(peaks, 0)[None, :, :])
        tile = heads.tile(members._replace(indices=token), kv_head * heads.group + members.indices)
        frame.store(self.node.outputs[0], tile, tl.sum(mixed * fades, 0) / tl.sum(totals * fades, 0))
