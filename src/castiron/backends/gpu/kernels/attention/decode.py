"""Attention over the paged cache, for a token at a time."""

from castiron.backends.gpu.frame import Launch, Tasks, number
from castiron.backends.gpu.instructions import await_earlier
from castiron.backends.gpu.kernels.attention.cache import Cache
from castiron.backends.gpu.kernels.attention.heads import Blocking, Sight, Softmax
from castiron.backends.gpu.kernels.attention.partials import SPLIT, UNSPLIT, Partials
from castiron.backends.gpu.source import Value, both, ceil_div, loop, tl, when
from castiron.backends.gpu.tile import Rows, Tile
from castiron.ir.buffers import Role
from castiron.ir.dtypes import I32


class Decoder:
    def __init__(self, cache: Cache) -> None:
        self._frame, self._cache, self._heads, self._partials = cache.frame, cache, cache.heads, Partials(cache.heads)
        self._tickets = cache.frame.reserve("tickets", (self._partials.programs,), I32, Role.STATE)  # Zeros at rest.

    def launch(self, tokens: int) -> Launch:
        pairs = tokens * self._cache.kv_heads
        spans = self._partials.spans(pairs)
        blocking = self._heads.blocking(SPLIT if spans > 1 else UNSPLIT)
        return Launch(blocking.code(self._attend)._replace(early=True), (pairs * spans,), (spans,))

    def _group_tile(self, token: Value, kv_head: Value, members: Rows) -> Tile:
        return self._heads.tile(members._replace(indices=token), kv_head * self._heads.group + members.indices)

    def _sight(self, own: Value, lanes: Value) -> Sight:
        before = self._cache.band.before
        return Sight(None, own, lanes[None, :], None if before is None else own - before)

    def _attend(self, tasks: Tasks, blocking: Blocking) -> None:
        """The last span to end merges them all."""
        frame, cache, heads, spans, step = self._frame, self._cache, self._heads, number(0), blocking.streamed
        for task in tasks():
            pair, span = task // spans, task % spans
            token, kv_head = pair // cache.kv_heads, pair % cache.kv_heads
            position, pages = cache.place(token)
            length, lanes = position + 1, tl.arange(0, step)
            skipped = cache.first_step(position, step)
            share = self._partials.share(length - skipped * step, spans, step)
            used, first = ceil_div(length - skipped * step, share * step), skipped + span * share
            start = first * step

            # What earlier steps cached is asked for while this step's keys are still being made.
            slots = cache.slots(pages, kv_head, start, step, length)
            old = (start + lanes)[:, None] < position - (frame.length(cache.q) - frame.length(cache.first_rows))
            early = cache.load(slots._replace(live=old))
            await_earlier(frame.target)
            with when(span < used):
                members = self._partials.members(blocking.held)
                tile = self._group_tile(token, kv_head, members)
                softmax = Softmax(heads, frame.load(cache.q, tile, heads.dtype), members.size)
                late = cache.load(slots._replace(live=both(slots.live, old.eq(False))))
                keys, values = (tl.where(old, *halves) for halves in zip(early, late, strict=True))
                softmax.absorb(keys, values, self._sight(position - start, lanes))
                for index in loop(first + 1, tl.minimum(first + share, ceil_div(length, step))):
                    keys, values = cache.load(cache.slots(pages, kv_head, index * step, step, length))
                    softmax.absorb(keys, values, self._sight(position - index * step, lanes))
                with when(used.eq(1)):
                    frame.store(cache.output, tile, softmax.result())
                with when(used > 1):
                    self._partials.leave(task, members, softmax)
                    tl.debug_barrier()  # One thread takes the ticket for all.
                    with when(tl.atomic_add(frame[self._tickets] + pair, 1, sem="acq_rel").eq(used - 1)):
                        tl.store(frame[self._tickets] + pair, 0)
                        result, _ = self._partials.merge(pair * spans, used, members := self._partials.members())
                        frame.store(cache.output, self._group_tile(token, kv_head, members), result)
