"""Attention's gradient, with the probabilities computed again from the log sums.

A task holds a span of keys and takes past it every row that sees them, so the keys' and values' gradients are its own.
The queries' gradients have a part from each span. A sequence's spans are dealt to a fixed number of crews, each of
which adds into its own copy; a second phase adds the copies in order. So no sum depends on the threads.
"""

import operator
from functools import reduce
from typing import NamedTuple

from castiron.backends.cpu.dots import CHUNK, PairDot, load_tile, store_tile, zero_tile
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.attention.heads import SPAN, Heads, Range, lanes_within
from castiron.backends.cpu.kernels.attention.packed import Uncached
from castiron.backends.cpu.kernels.attention.spans import Kept
from castiron.backends.cpu.kernels.panels import row_lines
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
    fma,
    join,
    loop,
    maximum,
    minimum,
    select,
    stack,
    vectors,
)
from castiron.backends.cpu.vector_math import LOG2_E, exp2, narrow
from castiron.ir import dtypes
from castiron.ir.dims import round_up
from castiron.ir.graph import Result
from castiron.ir.schedule import Kernel
from castiron.primitives import LOWEST, SelfAttentionGradient

_CREWS = 4
_BATCH_ROWS = 96  # Rows whose parts of the keys' and values' gradients are added at once.
_SUMMED_QUERIES = 64


class _Operand(NamedTuple):
    """A matrix on the stack, with its bytes from row to row and from step to step of a product."""

    start: Pointer
    row_bytes: int
    step_bytes: int

    def at(self, row: Index, step: Index = 0) -> Pointer:
        return self.start + (row * self.row_bytes + step * self.step_bytes)

    def below(self, row: Index, step: Index = 0) -> "_Operand":
        return self._replace(start=self.at(row, step))


def _multiply(
    heads: Heads,
    sums: Pointer,
    pitch: int,
    width: int,
    left: _Operand,
    right: _Operand,
    depth: Index,
    add: bool = False,
) -> None:
    """sums [a tile's rows, width] = left @ right. Every operand is padded, so there is one shape of tile."""
    for column in range(0, width, heads.tile_width):
        tile = zero_tile(heads.isa, heads.tile_rows, min(width - column, heads.tile_width) // heads.lanes)
        if add:
            load_tile(tile, sums + column, pitch)
        for step in loop(ceil_div(depth, heads.dot.run)):
            lefts = [left.at(row, step) for row in range(heads.tile_rows)]
            heads.dot.step(tile, lefts, right.at(0, step) + column * heads.dot.right_bytes, [None] * len(tile[0]))
        store_tile(tile, sums + column, pitch)


class _Crews:
    """Each crew's sums for the queries: [crews, batch, heads, tokens, padded head]."""

    def __init__(self, work: Uncached) -> None:
        self._work, self._heads = work, work.heads

    def at(self, crew: Value, row: Value) -> Pointer:
        """`row` counts from the sequence's first."""
        work, heads, frame = self._work, self._heads, self._work.frame
        (copies,), (query, head) = frame.kernel.scratch, heads.locate(work.kv_head, row)
        head += 0 if heads.batch is None else heads.batch * (heads.kv_heads * heads.group)
        first = crew * (frame.length(copies) // _CREWS) + head * work.places.query_tokens + work.sequence.first_query
        return frame.row(copies, first + query)

    def first_query(self, crew: Value) -> Value:
        """Its sums exist from here on."""
        return self._work.sight.queries_of(crew * SPAN)[0]

    def clear(self, crew: Value) -> None:
        heads = self._heads
        for row in loop(self.first_query(crew) * heads.group, self._work.sequence.queries * heads.group):
            for offset in range(0, heads.padded_dim, heads.lanes):
                (self.at(crew, row) + offset).store((F32 * heads.lanes)(0))


class _Span:
    """One span of one key head. Rows count from the sequence's first."""

    def __init__(self, work: Uncached, span: Value) -> None:
        self.frame, self.work, self.span, self.node = work.frame, work, span, work.frame.kernel.nodes[0]
        self.incoming, self.result, self.log_sums, *_ = self.node.inputs
        self.heads, self.dot, self.lanes = heads, dot, _ = work.heads, work.dot, work.heads.lanes

        def panels() -> _Operand:
            return _Operand(stack(I8, SPAN * work.row_bytes), work.row_bytes, heads.tile_width * dot.right_bytes)

        def across(rows: int) -> _Operand:
            return _Operand(stack(I8, rows * work.value_bytes), 0, work.value_bytes * dot.run)

        def by_row(rows: int, pitch: int) -> _Operand:
            return _Operand(stack(I8, rows * pitch), pitch, dot.left_bytes)

        def by_key() -> _Operand:
            step_bytes = SPAN * dot.left_bytes + CACHE_LINE
            return _Operand(stack(I8, _BATCH_ROWS // dot.run * step_bytes), dot.left_bytes, step_bytes)

        # Of the span.
        self.keys, self.values, self.keys_across = panels(), panels(), across(SPAN)
        self.d_keys, self.d_values = (stack(F32, (SPAN + heads.tile_rows) * heads.padded_dim) for _ in range(2))
        # Of a batch of rows. `alongs` has each one's incoming gradient times its result.
        self.queries, self.d_outputs = (by_row(_BATCH_ROWS, heads.left_pitch) for _ in range(2))
        self.queries_across, self.d_outputs_across = across(_BATCH_ROWS), across(_BATCH_ROWS)
        self.weights_by_key, self.d_scores_by_key = by_key(), by_key()
        self.logs, self.alongs = stack(F32, _BATCH_ROWS), stack(F32, _BATCH_ROWS)
        # Of a tile.
        self.scores, self.d_weights = (stack(F32, heads.tile_rows * SPAN) for _ in range(2))
        self.d_scores = by_row(heads.tile_rows, SPAN // dot.run * dot.left_bytes + CACHE_LINE)
        self.d_queries = stack(F32, heads.tile_rows * heads.padded_dim)

    def run(self) -> None:
        frame, heads, work, first_key = self.frame, self.heads, self.work, self.span * SPAN
        keys = minimum(work.sequence.keys - first_key, SPAN)
        work.across_rows(work.lines("k", first_key, keys), self.keys.start)
        work.across_rows(work.lines("v", first_key, keys), self.values.start)
        work.across_values(work.lines("k", first_key, keys), self.keys_across.start)
        for index in loop(0, (keys + heads.tile_rows) * heads.padded_dim, self.lanes):
            for sums in (self.d_keys, self.d_values):
                (sums + index).store((F32 * self.lanes)(0))

        stop = work.sight.queries_of(first_key + keys - 1)[1] * heads.group
        for first in loop(work.sight.queries_of(first_key)[0] * heads.group, stop, _BATCH_ROWS):
            self._load_batch(first, minimum(stop - first, _BATCH_ROWS))
            self._take_batch(first, minimum(stop - first, _BATCH_ROWS))

        _, d_keys, d_values, *_ = self.node.outputs
        for name, sums, factor in ((d_keys, self.d_keys, work.op.scale), (d_values, self.d_values, 1.0)):
            for key in loop(keys) if name in frame.kernel.writes else ():
                for offset, mask in vectors(heads.head_dim, self.lanes):
                    total = (sums + key * heads.padded_dim + offset).load(self.lanes) * factor
                    place = heads.place(work.sequence.first_key + first_key + key, work.kv_head, offset)
                    frame.store(name, *place, total, mask)

    def _visible(self, row: Value) -> Range:
        return self.work.sight.keys_of(row // self.heads.group, self.span * SPAN, SPAN)

    def _load_batch(self, first: Value, count: Value) -> None:
        frame, heads, work, dtype = self.frame, self.heads, self.work, self.dot.dtype
        for index in loop(count):
            row, along = work.sequence.first_query * heads.group + first + index, Variable((F32 * self.lanes)(0))
            heads.prepare(work.names["q"], work.kv_head, row, self.queries.at(index))
            heads.prepare(self.incoming, work.kv_head, row, self.d_outputs.at(index))
            for _, place, mask in heads.pieces(work.kv_head, row):
                incoming, result = (frame.load(name, *place, mask) for name in (self.incoming, self.result))
                along.value = fma(incoming, result, along.value)
            token, head = heads.locate(work.kv_head, row)
            self.logs[index] = maximum(LOWEST, heads.note(self.log_sums, token, head).load() * LOG2_E)
            self.alongs[index] = along.value.sum()
            if _gradient(frame).from_log_sums:
                self.alongs[index] -= heads.note(self.node.inputs[-1], token, head).load()
        for rows, target in ((self.queries, self.queries_across), (self.d_outputs, self.d_outputs_across)):
            lines = row_lines(heads.isa, rows.start, dtype, rows.row_bytes // dtype.nbytes(1), count, heads.head_dim)
            work.across_values(lines, target.start)

    def _take_batch(self, first: Value, count: Value) -> None:
        heads, dim = self.heads, self.heads.padded_dim
        start, stop = (
            self._visible(first)[0] // heads.tile_width * heads.tile_width,
            self._visible(first + count - 1)[1],
        )
        for top in loop(0, count, heads.tile_rows):
            seen = minimum(self._visible(first + top + heads.tile_rows - 1)[1], stop)
            for key in loop(start, seen, heads.tile_width):
                for sums, rows, panels in (
                    (self.scores, self.queries, self.keys),
                    (self.d_weights, self.d_outputs, self.values),
                ):
                    _multiply(
                        heads, sums + key, SPAN, heads.tile_width, rows.below(top), panels.below(key), heads.head_dim
                    )
            self._differentiate(first, top, count, (start, minimum(stop + heads.tile_rows, SPAN)))
            left, right = (each.below(0, start // self.dot.run) for each in (self.d_scores, self.keys_across))
            _multiply(heads, self.d_queries, dim, dim, left, right, seen - start)
            self._add_to_crew(first + top, minimum(count - top, heads.tile_rows))
        for sums, left, right in (
            (self.d_values, self.weights_by_key, self.d_outputs_across),
            (self.d_keys, self.d_scores_by_key, self.queries_across),
        ):
            for key in loop(start, stop, heads.tile_rows):
                _multiply(heads, sums + key * dim, dim, dim, left.below(key), right, count, add=True)

    def _differentiate(self, first: Value, top: Value, count: Value, keys: Range) -> None:
        """Go back through softmax and dropout for one tile, in as many rows at a time as a step of a product takes."""
        heads, dot = self.heads, self.dot
        kept = self.work.draw(I64(0), self.span, first + top) if self.work.op.draw else None
        for step in loop(0, heads.tile_rows, dot.run):
            rows = [step + each for each in range(dot.run)]
            ranges = [(self._visible(first + top + row), top + row < count) for row in rows]
            visible = [(start, select(exists, stop, 0)) for (start, stop), exists in ranges]
            for start in loop(*keys, CHUNK):
                weights, d_scores = [], []
                for row, seen in zip(rows, visible, strict=True):
                    pairs = [self._at(first, top, row, start + i, seen, kept) for i in range(0, CHUNK, self.lanes)]
                    dot.prepare([pair[1] for pair in pairs], self.d_scores.at(row, start // dot.run))
                    weights.append(narrow(heads.isa, join([pair[0] for pair in pairs]), dot.dtype))
                    d_scores.append(narrow(heads.isa, join([pair[1] for pair in pairs]), dot.dtype))
                for target, chunks in ((self.weights_by_key, weights), (self.d_scores_by_key, d_scores)):
                    target.at(start, (top + step) // dot.run).store(reduce(Value.interleave, chunks))

    def _at(self, first: Value, top: Value, row: Value, key: Value, visible: Range, kept: Kept | None) -> list[Value]:
        """A vector of weights, and of score gradients. Both are zero where the row cannot see."""
        work, op, lanes = self.work, self.work.op, self.lanes
        score, d_weight = ((each + row * SPAN + key).load(lanes) for each in (self.scores, self.d_weights))
        if op.adjusted:  # Beside a vast bias, a log sum is too coarse to be trusted.
            exponent = minimum(
                0.0, work.adjust(I64(0), self.span, first + top + row, key, score) - self.logs[top + row]
            )
        else:
            exponent = fma(score, work.sharpness, -self.logs[top + row])
        weight = probability = exp2(exponent, coarse=isinstance(self.dot, PairDot))
        if op.draw and kept:
            weight, d_weight = (select(kept(row, key), each * op.draw.scale, 0.0) for each in (weight, d_weight))
        seen, d_score = lanes_within(visible, key, lanes), probability * (d_weight - self.alongs[top + row])
        if _gradient(self.frame).to_mask:
            query, head = self.heads.locate(work.kv_head, first + top + row)
            self.frame.store(
                self.node.outputs[3], self.heads.place(query, head)[0], self.span * SPAN + key, d_score, seen
            )
        return [select(seen, each, 0.0) for each in (weight, d_score)]

    def _add_to_crew(self, first: Value, count: Value) -> None:
        dim = self.heads.padded_dim
        for row in loop(count):
            totals = _Crews(self.work).at(self.span % _CREWS, first + row)
            for offset in range(0, dim, self.lanes):
                parts = (totals + offset).load(self.lanes), (self.d_queries + row * dim + offset).load(self.lanes)
                (totals + offset).store(parts[0] + parts[1])


def _gradient(frame: Frame) -> SelfAttentionGradient:
    (node,) = frame.kernel.nodes
    assert isinstance(node.op, SelfAttentionGradient)
    return node.op


def _work(frame: Frame) -> Uncached:
    return Uncached(frame, _gradient(frame).forward, frame.kernel.nodes[0].inputs[3:])


def take_spans(frame: Frame) -> None:
    work = _work(frame)
    for crew in work.take(work.places.shares(_CREWS, SPAN)):
        _Crews(work).clear(crew)
        for span in loop(crew, ceil_div(work.sequence.keys, SPAN), _CREWS):
            _Span(work, span).run()


def add_crews(frame: Frame) -> None:
    work, d_queries = _work(frame), frame.kernel.nodes[0].outputs[0]
    heads, crews = work.heads, _Crews(work)
    for query in work.take(work.places.blocks(_SUMMED_QUERIES)):
        stop = minimum(query + _SUMMED_QUERIES, work.sequence.queries)
        for row in loop(query * heads.group, stop * heads.group) if d_queries in frame.kernel.writes else ():
            count = Variable(0)
            for crew in loop(minimum(ceil_div(work.sequence.keys, SPAN), _CREWS)):
                count.value += (crews.first_query(crew) <= row // heads.group).to(I64)
            for offset, place, mask in heads.pieces(work.kv_head, work.sequence.first_query * heads.group + row):
                total = Variable((F32 * heads.lanes)(0))
                for crew in loop(count.value):
                    total.value += (crews.at(crew, row) + offset).load(heads.lanes)
                frame.store(d_queries, *place, total.value * work.op.scale, mask)


def _scratch(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Result]:
    (node,) = kernel.nodes
    assert isinstance(node.op, SelfAttentionGradient)
    rows = reduce(operator.mul, specs[node.inputs[2]].shape, _CREWS)
    return {"crews": Result((rows, round_up(node.op.forward.head_dim, isa.lanes)), dtypes.F32)}


SKELETON = Skeleton((take_spans, add_crews), _scratch)
