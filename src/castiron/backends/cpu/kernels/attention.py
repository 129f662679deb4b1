"""Causal attention over the paged cache, with no score matrix.

Keys are cut into spans at fixed positions. Each span gives a row its own partial result (weighted values, largest
score, sum of weights), and partials merge in order of position. A step of many tokens merges them as it goes; a
step of few spreads the spans over the threads and merges in a second phase. Both give the same bits.
"""

import operator
from dataclasses import replace
from functools import reduce

from castiron.backends.cpu.dots import CHUNK, Dot, Masks, PairDot, Tile, dot_for
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.skeleton import Skeleton, Specs
from castiron.backends.cpu.llvm import (
    CACHE_LINE,
    F32,
    I8,
    I64,
    Index,
    Pointer,
    Value,
    Variable,
    ceil_div,
    first_lanes,
    fma,
    loop,
    maximum,
    minimum,
    repeat_while,
    select,
    specialize,
    stack,
    vectors,
    when,
)  # fmt: skip
from castiron.backends.cpu.vector_math import LOG2_E, exp2
from castiron.ir import dtypes
from castiron.ir.buffers import Panels
from castiron.ir.dims import Extent, fixed, round_up
from castiron.ir.graph import Result
from castiron.ir.schedule import Kernel
from castiron.primitives import PAGE_TOKENS, Attention

SPAN = 4 * PAGE_TOKENS
_FEW_TOKENS = 8
_BLOCK_VALUES = 8192  # Of the queries that one task takes past the keys.
_NEVER = float("-inf")


def _tile_vectors(isa: Isa) -> int:
    return 4 if isa.accumulators >= 24 else 2


def _partial_size(isa: Isa, head_dim: int) -> int:
    """The weighted values fill whole vectors; the last vector holds the largest score and the sum of weights."""
    return round_up(head_dim, isa.lanes) + isa.lanes


class _Attention:
    """What the two phases share. A row is one query head of one token; a key head's rows go token by token."""

    def __init__(self, frame: Frame) -> None:
        ((op, inputs, (self.output, *_)),) = frame.kernel.nodes
        assert isinstance(op, Attention)
        self.queries, self.keys, self.values, positions, seats, self.page_table = inputs
        self.frame, self.lanes, self.scale = frame, frame.isa.lanes, op.scale
        self.positions, self.seats = frame[positions], frame[seats]
        cache = frame.forms[self.keys]
        self.kv_heads, self.head_dim = fixed(cache.shape[0]), cache.width
        self.group = frame.forms[self.queries].width // (self.kv_heads * self.head_dim)
        self.dot = dot_for(frame.isa, cache.dtype, self.head_dim)
        self.partial_size = _partial_size(frame.isa, self.head_dim)
        self.peak = self.partial_size - self.lanes  # Where a partial keeps its largest score,
        self.total = self.peak + 1  # and its sum of weights.

        self.tokens = frame.length(self.queries)
        longest = Variable(1)
        for token in loop(select(self.tokens <= _FEW_TOKENS, self.tokens, 0)):
            longest.value = maximum(longest.value, self.spans_seen(token))
        self.shared_spans = longest.value  # Above 1 if spans are spread over the threads.

    def position(self, token: Index) -> Value:
        return self.positions[token].to(I64)

    def spans_seen(self, token: Value) -> Value:
        return self.position(token) // SPAN + 1

    def head_of(self, name: str, kv_head: Value, row: Value) -> Pointer:
        return self.frame.row(name, row // self.group) + (kv_head * self.group + row % self.group) * self.head_dim

    def shared_partial(self, kv_head: Value, span: Index, row: Value) -> Pointer:
        rows = (kv_head * self.shared_spans + span) * self.tokens * self.group + row
        return self.frame[self.frame.kernel.scratch[0]] + rows * self.partial_size

    def merge(self, into: Pointer, later: Pointer) -> None:
        peak = maximum(into[self.peak], later[self.peak])
        old, new = exp2(into[self.peak] - peak), exp2(later[self.peak] - peak)
        into[self.peak], into[self.total] = peak, fma(into[self.total], old, later[self.total] * new)
        for column in loop(0, self.peak, self.lanes):
            (into + column).store(fma((into + column).load(self.lanes), old, (later + column).load(self.lanes) * new))

    def finish(self, partial: Pointer, kv_head: Value, row: Value) -> None:
        target, inverse = self.head_of(self.output, kv_head, row), 1.0 / partial[self.total]
        for column, mask in vectors(self.head_dim, self.lanes):
            (target + column).store((partial + column).load(self.lanes) * inverse, mask)


class _Spans:
    """Takes one tile of rows through one span of keys."""

    def __init__(self, attention: _Attention) -> None:
        self.attention, self.dot, self.lanes = attention, attention.dot, attention.lanes
        self.vectors = _tile_vectors(self.dot.isa)
        self.tile_rows = self.dot.tile_rows(self.vectors)
        self.query_pitch = round_up(attention.head_dim, CHUNK) // self.dot.run * self.dot.left_bytes
        self.weights_pitch = SPAN // self.dot.run * self.dot.left_bytes + CACHE_LINE
        self.key_bytes = self.dot.dtype.nbytes(attention.head_dim)
        self.scores = stack(F32, self.tile_rows * SPAN)
        self.peaks = stack(F32, self.tile_rows * self.lanes)
        self.weights = stack(I8, self.tile_rows * self.weights_pitch)

    def _zeros(self, rows: int, vectors: int) -> Tile:
        return [[Variable((F32 * self.lanes)(0)) for _ in range(vectors)] for _ in range(rows)]

    def _key(self, cache: Pointer, pages: Pointer, key: Value) -> Pointer:
        return cache + (pages[key // PAGE_TOKENS].to(I64) * PAGE_TOKENS + key % PAGE_TOKENS) * self.key_bytes

    def _step(self, dot: Dot, tile: Tile, lefts: list[Pointer], right: Pointer, masks: Masks) -> None:
        # Keys and values take turns, in runs too short for the hardware to get ahead of.
        for line in range(0, len(masks) * self.lanes * dot.right_bytes, CACHE_LINE):
            (right + (PAGE_TOKENS * self.key_bytes + line)).prefetch()
        dot.step(tile, lefts, right, masks)

    def score(self, queries: Pointer, visible: list[Value], cache: Pointer, pages: Pointer) -> list[Value]:
        """Fill `scores`, with minus infinity beyond each row's `visible` keys, and give each row's largest."""
        dot, lanes, width, height = self.dot, self.lanes, self.vectors * self.lanes, len(visible)
        peaks = [self.peaks + row * lanes for row in range(height)]  # The tile leaves no register for them.
        for peak in peaks:
            peak.store((F32 * lanes)(_NEVER))
        for first in loop(0, ceil_div(visible[-1], CHUNK) * CHUNK, width):
            panel, tile = self._key(cache, pages, first), self._zeros(height, self.vectors)
            for step in loop(self.attention.head_dim // dot.run):
                lefts = [queries + step * dot.left_bytes + row * self.query_pitch for row in range(height)]
                self._step(dot, tile, lefts, panel + step * (width * dot.right_bytes), [None] * self.vectors)
            with when(first + width > visible[0]):
                for sums, count in zip(tile, visible, strict=True):
                    for vector, total in enumerate(sums):
                        total.value = select(first_lanes(count - first - vector * lanes, lanes), total.value, _NEVER)
            for row, (sums, peak) in enumerate(zip(tile, peaks, strict=True)):
                for vector, total in enumerate(sums):
                    (self.scores + first + (row * SPAN + vector * lanes)).store(total.value)
                peak.store(reduce(maximum, (total.value for total in sums), peak.load(lanes)))
        return [peak.load(lanes).fold(maximum) for peak in peaks]

    def weigh(self, peaks: list[Value], keys: Value) -> list[Value]:
        """Turn the scores into weights, and give each row's sum."""
        lanes, coarse = self.lanes, isinstance(self.dot, PairDot)
        (totals,) = self._zeros(1, len(peaks))
        for first in loop(0, keys, CHUNK):
            for row, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                scores = ((self.scores + first + (row * SPAN + i)).load(lanes) for i in range(0, CHUNK, lanes))
                chunk = [exp2(each - peak, coarse=coarse) for each in scores]
                total.value += reduce(operator.add, chunk)
                self.dot.prepare(chunk, self.weights + self.dot.left_size(first) + row * self.weights_pitch)
        return [total.value.sum() for total in totals]

    def mix(self, partials: Pointer, height: int, cache: Pointer, pages: Pointer, keys: Value) -> None:
        dot, lanes, head_dim = self.dot, self.lanes, self.attention.head_dim
        width = self.vectors * lanes

        def mix_columns(column: Index, count: int) -> None:
            masks = [first_lanes(count - i, lanes) if count - i < lanes else None for i in range(0, count, lanes)]
            tile, whole = self._zeros(height, len(masks)), keys // dot.run * dot.run

            def step(dot: Dot, key: Value, values: Pointer) -> None:
                lefts = [self.weights + dot.left_size(key) + row * self.weights_pitch for row in range(height)]
                self._step(dot, tile, lefts, values + column * dot.right_bytes, masks)

            for first in loop(0, whole, PAGE_TOKENS):
                page = self._key(cache, pages, first)
                for key in loop(0, minimum(whole - first, PAGE_TOKENS), dot.run):
                    step(dot, first + key, page + key * self.key_bytes)
            if isinstance(dot, PairDot):
                with when(whole < keys):  # The slot after the last key may hold anything.
                    step(replace(dot, kept_bits=0xFFFF), whole, self._key(cache, pages, whole))
            for row, sums in enumerate(tile):
                for vector, total in enumerate(sums):
                    (partials + column + (row * self.attention.partial_size + vector * lanes)).store(total.value)

        if head_dim >= width:
            for column in loop(0, head_dim - head_dim % width, width):
                mix_columns(column, width)
        if head_dim % width:
            mix_columns(head_dim - head_dim % width, head_dim % width)


def attend(frame: Frame) -> None:
    at = _Attention(frame)
    spans, group, lanes, size = _Spans(at), at.group, at.lanes, at.partial_size
    # A power of two, and blocks start at its multiples, so that all of a block's tokens end in the same span.
    block_tokens = min(1 << max(_BLOCK_VALUES // (group * at.head_dim), 1).bit_length() - 1, PAGE_TOKENS)
    queries = stack(I8, block_tokens * group * spans.query_pitch)
    merged, latest = stack(F32, block_tokens * group * size), stack(F32, spans.tile_rows * size)
    shared = at.shared_spans > 1

    def continues(token: Value) -> Value:
        same_sequence = at.seats[token].eq(at.seats[maximum(token - 1, 0)])
        return (token > 0) & same_sequence & (at.position(token) % block_tokens > 0)

    for task in frame.tasks(at.kv_heads * at.tokens * at.shared_spans):
        lane, only_span = task // at.shared_spans, task % at.shared_spans
        kv_head, token = lane // at.tokens, lane % at.tokens
        with when(~continues(token) & (only_span < at.spans_seen(token))):
            end = Variable(token + 1)
            with repeat_while(lambda: (end.value < at.tokens) & continues(minimum(end.value, at.tokens - 1))):  # noqa: B023
                end.value += 1
            first_row, rows = token * group, (end.value - token) * group
            for row in loop(rows):
                query = at.head_of(at.queries, kv_head, first_row + row)
                for first in range(0, at.head_dim, CHUNK):
                    masks = {i: first_lanes(at.head_dim - i, lanes) for i in range(first, first + CHUNK, lanes)}
                    chunk = [(query + i).load(lanes, mask) * (at.scale * LOG2_E) for i, mask in masks.items()]
                    at.dot.prepare(chunk, queries + row * spans.query_pitch + at.dot.left_size(first))

            head_start = kv_head * frame.length(at.keys, 1) * spans.key_bytes
            keys, values = (frame[name].cast(I8) + head_start for name in (at.keys, at.values))
            for span in loop(only_span, select(shared, only_span + 1, at.spans_seen(token))):
                pages = frame.row(at.page_table, at.seats[token].to(I64)) + span * (SPAN // PAGE_TOKENS)
                seen_by_first = at.position(token) + 1 - span * SPAN
                for top in loop(0, rows, spans.tile_rows):
                    count = minimum(rows - top, spans.tile_rows)
                    local = select(span.eq(0), (merged + top * size).address, latest.address)
                    partials = Pointer(
                        select(shared, at.shared_partial(kv_head, span, first_row + top).address, local), F32
                    )
                    for height in specialize(count, range(1, spans.tile_rows + 1)):
                        visible = [minimum(seen_by_first + (top + row) // group, SPAN) for row in range(height)]
                        peaks = spans.score(queries + top * spans.query_pitch, visible, keys, pages)
                        for row, (peak, total) in enumerate(zip(peaks, spans.weigh(peaks, visible[-1]), strict=True)):
                            partials[row * size + at.peak], partials[row * size + at.total] = peak, total
                        spans.mix(partials, height, values, pages, visible[-1])
                    for row in loop(select(shared | span.eq(0), 0, count)):
                        at.merge(merged + (top + row) * size, latest + row * size)
            for row in loop(select(shared, 0, rows)):
                at.finish(merged + row * size, kv_head, first_row + row)


def merge_spans(frame: Frame) -> None:
    at = _Attention(frame)
    for task in frame.tasks(select(at.shared_spans > 1, at.tokens * at.kv_heads, 0)):
        kv_head, token = task // at.tokens, task % at.tokens
        for span in loop(1, at.spans_seen(token)):
            for row in loop(token * at.group, (token + 1) * at.group):
                at.merge(at.shared_partial(kv_head, 0, row), at.shared_partial(kv_head, span, row))
        for row in loop(token * at.group, (token + 1) * at.group):
            at.finish(at.shared_partial(kv_head, 0, row), kv_head, row)


def _scratch(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Result]:
    ((op, (queries, keys, *_), _),) = kernel.nodes
    assert isinstance(op, Attention)
    head_dim = fixed(specs[keys].shape[2])
    spans: Extent = (op.keys + (SPAN - 1)) // SPAN
    rows = _FEW_TOKENS * fixed(specs[queries].shape[1]) // head_dim
    return {"partials": Result((spans, rows, _partial_size(isa, head_dim)), dtypes.F32)}


def _layouts(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Panels]:
    """Scores run across keys and sum over a head's values; the output does the reverse."""
    _, keys, values, *_ = kernel.nodes[0].inputs
    run = dot_for(isa, specs[keys].dtype, fixed(specs[keys].shape[2])).run
    return {keys: Panels(_tile_vectors(isa) * isa.lanes, run), values: Panels(run, 1)}


SKELETON = Skeleton((attend, merge_spans), _scratch, _layouts)
