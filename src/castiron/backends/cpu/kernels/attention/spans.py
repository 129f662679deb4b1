"""The forward pass of a block of rows over spans of keys.

Each span gives a row its own partial result (weighted values, largest score, sum of weights), and partials merge
in order of position. So a row's bits do not depend on its block, nor on which thread took which span.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from castiron.backends.cpu.dots import CHUNK, Dot, Masks, PairDot, Tile, store_tile, zero_tile
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.attention.heads import SPAN, Heads, Range, Sight, lanes_within
from castiron.backends.cpu.llvm import (
    CACHE_LINE,
    F32,
    I8,
    Index,
    Pointer,
    Value,
    ceil_div,
    first_lanes,
    fma,
    loop,
    maximum,
    minimum,
    select,
    specialize,
    stack,
    when,
)
from castiron.backends.cpu.vector_math import NEVER, exp2
from castiron.ir.dims import round_up
from castiron.primitives import LOWEST, PAGE_TOKENS

Kept = Callable[[Index, Value], Value]  # From a row of the tile and a key of the span, the mask of a vector of weights.
Adjust = Callable[[Value, Value, Value], Value]  # From a row of the block, a key of the span and products, to scores.


class Operands(NamedTuple):
    """One span's keys and values, each contiguous within a page's worth of positions."""

    keys: Callable[[Value], Pointer]  # The panel that starts at a key.
    values: Callable[[Value], Pointer]  # The values from a key on.
    value_bytes: int  # From key to key.
    lookahead: int = 0  # How far ahead to prefetch, if they come from memory.
    draw: Callable[[Value], Kept] | None = None  # Dropout, for the tile from a row on.
    adjust: Adjust | None = None


def partial_size(isa: Isa, head_dim: int) -> int:
    """The weighted values fill whole vectors; the last vector holds the largest score and the sum of weights."""
    return round_up(head_dim, isa.lanes) + isa.lanes


class Partials:
    def __init__(self, heads: Heads) -> None:
        self._heads, self.size = heads, partial_size(heads.isa, heads.head_dim)
        self.peak, self.total = heads.padded_dim, heads.padded_dim + 1  # The peak is a power of 2's exponent.

    def merge(self, into: Pointer, later: Pointer) -> None:
        lanes, peak = self._heads.lanes, maximum(into[self.peak], later[self.peak])
        old, new = exp2(into[self.peak] - peak), exp2(later[self.peak] - peak)
        into[self.peak], into[self.total] = peak, fma(into[self.total], old, later[self.total] * new)
        for column in loop(0, self._heads.padded_dim, lanes):
            (into + column).store(fma((into + column).load(lanes), old, (later + column).load(lanes) * new))

    def finish(self, partial: Pointer, output: str, kv_head: Value, row: Value, gain: float = 1.0) -> None:
        factor = select(partial[self.total].eq(0.0), 0.0, gain / partial[self.total])
        for offset, place, mask in self._heads.pieces(kv_head, row):
            self._heads.frame.store(output, *place, (partial + offset).load(self._heads.lanes) * factor, mask)


class Block:
    """The rows of up to `tokens` neighbouring tokens of one sequence.

    `tokens` is a power of two, and blocks start at its multiples. `sharpness` turns a score into a power of 2.
    """

    def __init__(self, heads: Heads, sharpness: float, most_values: int) -> None:
        self.heads, self.dot, self.lanes, self.partials = heads, heads.dot, heads.lanes, Partials(heads)
        self.tokens = min(1 << max(most_values // (heads.group * heads.head_dim), 1).bit_length() - 1, SPAN)
        self.merged, self._latest = (stack(F32, self.tokens * heads.group * self.partials.size) for _ in range(2))
        self._queries = stack(I8, self.tokens * heads.group * heads.left_pitch)
        self._sharpness = sharpness
        self._weights_pitch = SPAN // self.dot.run * self.dot.left_bytes + CACHE_LINE
        self._scores, self._weights = (
            stack(F32, heads.tile_rows * SPAN),
            stack(I8, heads.tile_rows * self._weights_pitch),
        )
        self._peaks = stack(F32, heads.tile_rows * self.lanes)  # The tile leaves no register for them.

    def load(self, queries: str, kv_head: Value, token: Value, count: Value, position: Value, sight: Sight) -> None:
        self._sight = sight
        self.spans = sight.keys_of(position)[0] // SPAN, ceil_div(sight.keys_of(position + count - 1)[1], SPAN)
        self.first_row, self.rows, self._position = token * self.heads.group, count * self.heads.group, position
        for row in loop(self.rows):
            self.heads.prepare(queries, kv_head, self.first_row + row, self._queries + row * self.heads.left_pitch)

    def place_for(self, span: Value) -> Pointer:
        """Where a span's partials go, if `merge` is to follow."""
        return Pointer(select(span.eq(self.spans[0]), self.merged.address, self._latest.address), F32)

    def merge(self, span: Value) -> None:
        for row in loop(select(span > self.spans[0], self.rows, 0)):
            self.partials.merge(self.merged + row * self.partials.size, self._latest + row * self.partials.size)

    def attend(self, span: Value, operands: Operands, results: Pointer) -> None:
        heads, size = self.heads, self.partials.size
        for top in loop(0, self.rows, heads.tile_rows):
            kept = operands.draw(top) if operands.draw else None
            for height in specialize(minimum(self.rows - top, heads.tile_rows), range(1, heads.tile_rows + 1)):
                positions = (self._position + (top + row) // heads.group for row in range(height))
                visible = [self._sight.keys_of(each, span * SPAN, SPAN) for each in positions]
                keys = visible[0][0] // PAGE_TOKENS * PAGE_TOKENS, visible[-1][1]
                peaks = self._score(top, keys, visible, operands)
                for row, (peak, total) in enumerate(zip(peaks, self._weigh(peaks, keys, kept), strict=True)):
                    partial = results + (top + row) * size
                    partial[self.partials.peak], partial[self.partials.total] = peak, total
                whole = heads.head_dim - heads.head_dim % heads.tile_width
                for column in loop(0, whole, heads.tile_width) if whole else ():
                    self._mix(results + top * size, height, column, heads.tile_width, keys, operands)
                if whole < heads.head_dim:
                    self._mix(results + top * size, height, whole, heads.head_dim - whole, keys, operands)

    def _step(self, dot: Dot, tile: Tile, lefts: list[Pointer], right: Pointer, masks: Masks, lookahead: int) -> None:
        for line in range(0, len(masks) * self.lanes * dot.right_bytes, CACHE_LINE) if lookahead else ():
            (right + (lookahead + line)).prefetch()
        dot.step(tile, lefts, right, masks)

    def _score(self, top: Value, keys: Range, visible: list[Range], operands: Operands) -> list[Value]:
        """Fill the scores, with minus infinity beyond each row's `visible` keys, and give each row's peak."""
        heads, dot, lanes, height = self.heads, self.dot, self.lanes, len(visible)
        queries, peaks = self._queries + top * heads.left_pitch, [self._peaks + row * lanes for row in range(height)]
        for peak in peaks:
            peak.store((F32 * lanes)(LOWEST))
        for first in loop(keys[0], ceil_div(keys[1], CHUNK) * CHUNK, heads.tile_width):
            panel, tile = operands.keys(first), zero_tile(heads.isa, height, heads.vectors)
            for step in loop(-(-heads.head_dim // dot.run)):
                lefts = [queries + step * dot.left_bytes + row * heads.left_pitch for row in range(height)]
                right = panel + step * (heads.tile_width * dot.right_bytes)
                self._step(dot, tile, lefts, right, [None] * heads.vectors, operands.lookahead)
            places = [(row, first + i * lanes, each) for row, sums in enumerate(tile) for i, each in enumerate(sums)]
            if operands.adjust:
                for row, key, total in places:
                    total.value = operands.adjust(top + row, key, total.value)
            with when((first < visible[-1][0]) | (first + heads.tile_width > visible[0][1])):
                for row, key, total in places:
                    total.value = select(lanes_within(visible[row], key, lanes), total.value, NEVER)
            store_tile(tile, self._scores + first, SPAN)
            for sums, peak in zip(tile, peaks, strict=True):
                peak.store(reduce(maximum, (total.value for total in sums), peak.load(lanes)))
        return [peak.load(lanes).fold(maximum) * self._sharpness for peak in peaks]

    def _weigh(self, peaks: list[Value], keys: Range, kept: Kept | None) -> list[Value]:
        """Turn the scores into weights, and give each row's sum from before dropout."""
        lanes, coarse = self.lanes, isinstance(self.dot, PairDot)
        (totals,) = zero_tile(self.heads.isa, 1, len(peaks))
        for first in loop(*keys, CHUNK):
            columns = [first + offset for offset in range(0, CHUNK, lanes)]
            for row, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                scores = ((self._scores + key + row * SPAN).load(lanes) for key in columns)
                chunk = [exp2(fma(each, self._sharpness, -peak), coarse=coarse) for each in scores]
                total.value += reduce(operator.add, chunk)
                if kept:
                    chunk = [select(kept(row, key), weights, 0.0) for key, weights in zip(columns, chunk, strict=True)]
                self.dot.prepare(chunk, self._weights + self.dot.left_size(first) + row * self._weights_pitch)
        return [total.value.sum() for total in totals]

    def _mix(self, results: Pointer, height: int, column: Index, count: int, keys: Range, operands: Operands) -> None:
        """Weigh `count` columns of the values."""
        dot, lanes = self.dot, self.lanes
        masks = [first_lanes(count - i, lanes) if count - i < lanes else None for i in range(0, count, lanes)]
        tile, whole = zero_tile(dot.isa, height, len(masks)), keys[1] // dot.run * dot.run

        def step(dot: Dot, key: Value, values: Pointer) -> None:
            lefts = [self._weights + dot.left_size(key) + row * self._weights_pitch for row in range(height)]
            self._step(dot, tile, lefts, values + column * dot.right_bytes, masks, operands.lookahead)

        for first in loop(keys[0], whole, PAGE_TOKENS):
            page = operands.values(first)
            for key in loop(0, minimum(whole - first, PAGE_TOKENS), dot.run):
                step(dot, first + key, page + key * operands.value_bytes)
        if isinstance(dot, PairDot):
            with when(whole < keys[1]):  # The slot after the last key may hold anything.
                step(replace(dot, kept_bits=0xFFFF), whole, operands.values(whole))
        store_tile(tile, results + column, self.partials.size)
