"""Attention for a token at a time, with its keys split among programs. A tile's rows are one group's query heads."""

from castiron.backends.gpu.frame import Launch, Tasks, number
from castiron.backends.gpu.instructions import await_earlier
from castiron.backends.gpu.kernels.attention.cache import Cache
from castiron.backends.gpu.kernels.attention.heads import Blocking, Blockings, Sight, Softmax
from castiron.backends.gpu.maths import NEVER
from castiron.backends.gpu.source import Value, both, ceil_div, loop, power_of_two, tl, when
from castiron.backends.gpu.tile import Rows, Tile
from castiron.ir.buffers import Role
from castiron.ir.dtypes import I32

_SPLIT: Blockings = {128: Blocking(16, 128, 4, 1), 256: Blocking(16, 64, 4, 1), 2048: Blocking(16, 32, 4, 1)}
_UNSPLIT: Blockings = {**_SPLIT, 128: Blocking(16, 64, 4, 3), 256: Blocking(16, 64, 4, 3)}
_MOST_SPANS, _SHORTEST_SPAN, _MERGED_VALUES = 32, 128, 16384


class Decoder:
    def __init__(self, cache: Cache) -> None:
        frame = self._frame = cache.frame
        self._cache, self._heads = cache, cache.heads
        self._group = power_of_two(self._heads.group)
        self._most_spans = max(min(_MOST_SPANS, _MERGED_VALUES // (self._group * self._heads.padded)), 1)
        self._programs = 2 * frame.target.processors  # Keys are split only until there are so many.
        self._partials = frame.reserve("partials", (self._programs * self._group, self._heads.padded))
        self._weights = frame.reserve("weights", (self._programs * self._group, 2))  # Each partial's peak and total.
        self._tickets = frame.reserve("tickets", (self._programs,), I32, Role.STATE)  # Zeros between launches.

    def launch(self, tokens: int) -> Launch:
        pairs = tokens * self._cache.kv_heads
        spans = min(max(self._programs // pairs, 1), self._most_spans)
        blocking = self._heads.blocking(_SPLIT if spans > 1 else _UNSPLIT)
        return Launch(blocking.code(self._attend)._replace(early=True), (pairs * spans,), (spans,))

    def _group_tile(self, token: Value, kv_head: Value, members: Rows) -> Tile:
        return self._heads.tile(members._replace(indices=token), kv_head * self._heads.group + members.indices)

    def _attend(self, tasks: Tasks, blocking: Blocking) -> None:
        """The last span to end merges them all."""
        frame, cache, heads, spans, step = self._frame, self._cache, self._heads, number(0), blocking.streamed
        for task in tasks():
            pair, span = task // spans, task % spans
            token, kv_head = pair // cache.kv_heads, pair % cache.kv_heads
            position, pages = cache.place(token)
            length, lanes = position + 1, tl.arange(0, step)
            share = ceil_div(tl.maximum(ceil_div(length, spans), _SHORTEST_SPAN), step)  # In steps.
            used, start = ceil_div(length, share * step), span * share * step

            # What earlier steps cached is asked for while this step's keys are still being made.
            slots = cache.slots(pages, kv_head, start, step, length)
            old = (start + lanes)[:, None] < position - (frame.length(cache.q) - frame.length(cache.first_rows))
            early = cache.load(slots._replace(live=old))
            await_earlier(frame.target)
            with when(span < used):
                members = Rows.span(0, max(self._group, blocking.held), heads.group)
                tile = self._group_tile(token, kv_head, members)
                softmax = Softmax(heads, frame.load(cache.q, tile, heads.dtype), members.size)
                late = cache.load(slots._replace(live=both(slots.live, old.eq(False))))
                keys, values = (tl.where(old, *halves) for halves in zip(early, late, strict=True))
                softmax.absorb(keys, values, Sight(None, position - start, lanes[None, :]))
                for index in loop(span * share + 1, tl.minimum((span + 1) * share, ceil_div(length, step))):
                    keys, values = cache.load(cache.slots(pages, kv_head, index * step, step, length))
                    softmax.absorb(keys, values, Sight(None, position - index * step, lanes[None, :]))
                with when(used.eq(1)):
                    frame.store(cache.output, tile, softmax.result())
                with when(used > 1):
                    self._leave(task * self._group + members.indices, members, softmax)
                    with when(tl.atomic_add(frame[self._tickets] + pair, 1, sem="acq_rel").eq(used - 1)):
                        tl.store(frame[self._tickets] + pair, 0)
                        self._merge(pair * spans, used, token, kv_head)

    def _leave(self, places: Value, members: Rows, softmax: Softmax) -> None:
        frame, lanes = self._frame, tl.arange(0, self._heads.padded)[None, :]
        tl.store(frame.row(self._partials, places) + lanes, softmax.mixed.value, mask=members.live)
        for index, each in enumerate((softmax.peak, softmax.total)):
            tl.store(frame.row(self._weights, places) + index, each.value[:, None], mask=members.live)
        tl.debug_barrier()  # One thread takes the ticket for all.

    def _merge(self, first: Value, used: Value, token: Value, kv_head: Value) -> None:
        frame, heads, members = self._frame, self._heads, Rows.span(0, self._group, self._heads.group)
        spans = tl.arange(0, self._most_spans)[:, None, None]
        places = (first + spans) * self._group + members.indices[None, :, :]  # [spans, group, 1]
        live = (spans < used) & (members.indices[None, :, :] < heads.group)

        def load(addresses: Value, other: float) -> Value:
            return tl.load(addresses, live, other=other, cache_modifier=".cg")  # Other processors wrote them.

        peaks, totals = load(frame.row(self._weights, places), NEVER), load(frame.row(self._weights, places) + 1, 1.0)
        mixed = load(frame.row(self._partials, places) + tl.arange(0, heads.padded)[None, None, :], 0.0)
        fades = tl.exp2(peaks - tl.max(peaks, 0)[None, :, :])
        result = tl.sum(mixed * fades, 0) / tl.sum(totals * fades, 0)
        frame.store(self._cache.output, self._group_tile(token, kv_head, members), result)
