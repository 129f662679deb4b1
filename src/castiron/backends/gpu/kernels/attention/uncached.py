"""What both directions of attention without a cache share: its tiles of scores, and the dropout mask."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from castiron.backends.gpu.frame import Frame, Launch, Tasks, masked_load
from castiron.backends.gpu.instructions import LOG2_E
from castiron.backends.gpu.kernels.attention.heads import Blocking, Heads, Sight
from castiron.backends.gpu.kernels.attention.sequences import Block, Deal, places_of
from castiron.backends.gpu.kernels.dropout import Key, draw_words, settle, training_key, unpack
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.maths import widen
from castiron.backends.gpu.source import Index, Value, ceil_div, loop, tl
from castiron.backends.gpu.tile import Rows
from castiron.ir.dims import Sizes, round_up
from castiron.ir.dtypes import FLOATS, I32
from castiron.primitives import SelfAttention

_DRAWN = 32  # Tokens to a program: so few that little is drawn beyond the diagonal.
MASK_BYTES = 64 << 20  # A model's mask is drawn once and kept if it is no larger. Others are drawn where they are used.
_ALIGNED = 16  # Values of a caller's mask.


class Scores(NamedTuple):
    """A tile of them: [queries, keys], or its transpose."""

    block: Block
    head: Value
    query: Value  # Its first positions.
    key: Value
    shape: tuple[int, int]
    transposed: bool = False

    def along(self, axis: int, values: Value) -> Value:
        """Stands a vector along the queries, which are axis 0, or the keys."""
        return values[None, :] if axis != self.transposed else values[:, None]

    def positions(self, axis: int) -> Value:
        return self.along(axis, (self.query, self.key)[axis] + tl.arange(0, self.shape[axis]))


class Uncached(Skeleton):
    def __init__(self, frame: Frame, op: SelfAttention, inputs: Sequence[str], log_sums: str) -> None:
        super().__init__(frame)
        self.op, self.names, (self.q, self.k, self.v) = op, op.named(inputs), inputs[:3]
        count, kv_count = (op.heads(frame.forms[name].shape) for name in (self.q, self.k))
        sharpness = 1.0 if op.adjusted else op.scale * LOG2_E
        self.heads = Heads(frame, op.head_dim, count, count // kv_count, op.dtype, sharpness)
        self.places, self.keep_scale = places_of(frame, self.names), op.draw.scale if op.draw else 1.0
        self._mask, self._fills = "", False
        if op.draw and "positions" in self.names:
            self._words = round_up(frame.bound(op.keys), 128) // 32
            shape = count * self._words, round_up(frame.bound(frame.forms[self.q].shape[0]), 32)
            if 4 * math.prod(shape) <= MASK_BYTES:
                self._mask, self._fills = frame.reserve("mask", shape, I32), log_sums not in frame.kernel.reads
                if log_sums in frame.kernel.operands:
                    frame.companions[self._mask] = log_sums

    def launch(
        self, sizes: Sizes, phase: Callable[..., None], blocking: Blocking, of_keys: bool = False
    ) -> Iterator[Launch]:
        """The phase is given its blocking, its deal, and the alignment of any mask."""
        if self._fills:
            yield Launch.of(self._fill, tasks=ceil_div(self.rows(self.q, sizes), _DRAWN) * self.heads.count, warps=1)
        deal = Deal(of_keys, blocking.held, self.heads.count // (self.heads.group if of_keys else 1))
        aligned = "mask" in self.names and self.is_aligned(self.names["mask"], sizes, _ALIGNED)
        tasks, numbers = self.places.count(deal, sizes)
        yield Launch(blocking.code(phase, deal, _ALIGNED if aligned else 1), (tasks,), numbers)

    def _fill(self, tasks: Tasks) -> None:
        """Words that lie wholly beyond every token's own position are left undrawn."""
        frame, count, places = self.frame, self.heads.count, map(self.names.get, ("positions", "lengths", "samples"))
        assert self.op.draw
        for task in tasks():
            head, block = task % count, (tl.num_programs(0) - 1 - task) // count
            tokens = block * _DRAWN + tl.arange(0, _DRAWN)
            live = tokens < frame.length(self.q)
            positions, lengths, samples = (masked_load(frame[name] + tokens, live) for name in places if name)
            key = training_key(frame, samples, self.names["key"])
            for word in loop(0, tl.max(positions, 0) // 32 + 1):
                (bits,) = draw_words(self.op.draw.formula, word, head * lengths + positions, key)
                tl.store(frame.row(self._mask, head * self._words + word) + tokens, bits, live)

    def key(self, block: Block) -> Key:
        """Read once, before a block's loop."""
        return self.places.key(block) if self.op.draw and not self._mask else []

    def kept(self, tile: Scores, key: Key) -> Value | None:
        if not self.op.draw:
            return None
        span, shape = tile.block.queries, [tile.shape[0], tile.shape[1] // 32]
        if self._mask:
            queries, words = tile.positions(0), tile.along(1, tile.key // 32 + tl.arange(0, shape[1]))
            first = self.frame.row(self._mask, tile.head * self._words + words)
            found = masked_load(first + (span.origin + queries), queries < span.length)
        else:
            head, lanes = (
                tile.head + (0 if span.batch is None else span.batch * self.heads.count),
                tl.arange(0, math.prod(shape)),
            )
            query, word = (
                (lanes % shape[0], lanes // shape[0]) if tile.transposed else (lanes // shape[1], lanes % shape[1])
            )
            (drawn,) = draw_words(
                self.op.draw.formula, tile.key // 32 + word, head * span.length + tile.query + query, key
            )
            found = tl.reshape(settle(drawn, math.prod(shape)), shape[:: -1 if tile.transposed else 1])
        return unpack(found, int(not tile.transposed), list(tile.shape[:: -1 if tile.transposed else 1]))

    def in_mask(self, name: str, tile: Scores, unit: int = 1) -> tuple[Value, Value]:
        """The tile's addresses in a buffer of [batch, heads, queries, keys], and which of them exist."""
        queries, keys, block = tile.positions(0), tile.positions(1), tile.block
        assert block.queries.batch is not None
        addresses = self.frame.element(name, (block.queries.batch, tile.head, queries, keys), unit)
        return addresses, (queries < block.queries.length) & (keys < block.keys.length // unit * unit)

    def scores(self, tile: Scores, products: Value, unit: int) -> Value:
        """To be multiplied by the heads' sharpness. Those that cannot be seen are minus infinity."""
        frame, block = self.frame, tile.block
        scores = products * (self.op.scale * LOG2_E) if self.op.adjusted else products
        if slopes := self.names.get("alibi_slopes"):
            assert block.queries.batch is not None
            slope = tl.load(frame.element(slopes, (block.queries.batch, tile.head))) * -LOG2_E
            scores = tl.fma(abs((tile.positions(1) - (tile.positions(0) + block.shift)).to(tl.float32)), slope, scores)
        if mask := self.names.get("mask"):
            given, dtype = masked_load(*self.in_mask(mask, tile, unit)), frame.forms[mask].dtype
            if dtype in FLOATS:
                scores = tl.fma(widen(frame.target, given, dtype), LOG2_E, scores)
            else:
                scores = tl.where(given.ne(0), scores, -math.inf)
        own, left = tile.query + block.shift - tile.key, block.keys.length - tile.key
        return Sight.of(own, tile.shape, self.op.band, left, tile.transposed).hide(frame.target, scores)

    def finish(self, rows: Rows, head: Value, result: Value, logs: Value) -> None:
        """Store the forward pass's outputs."""
        output, log_sums = self.node.outputs
        self.frame.store(output, self.heads.tile(rows, head), result)
        if log_sums in self.frame.kernel.writes:
            tl.store(self.heads.note(log_sums, rows, head), logs * math.log(2), rows.live)

    def others(self, block: Block, deal: Deal, step: int) -> Iterator[Value]:
        """A loop over the first positions of the keys that a block of queries sees, or of the queries that see keys."""
        (before, after), length = self.op.band, (block.queries if deal.of_keys else block.keys).length
        (back, on), shift = ((after, before), -block.shift) if deal.of_keys else ((before, after), block.shift)
        start: Index = 0 if back is None else tl.maximum(block.position + shift - back, 0) // step
        stop = length if on is None else tl.minimum(tl.maximum(block.position + shift + (deal.size + on), 0), length)
        for index in loop(start, ceil_div(stop, step)):
            yield index * step
