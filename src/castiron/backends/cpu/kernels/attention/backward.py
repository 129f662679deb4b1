"""Attention's gradient, with the probabilities computed again from the log sums.

A task holds a span of keys and takes every later row past it, so the keys' and values' gradients are its own. The
queries' gradients have a part from each span. A sample's spans are dealt to a fixed number of crews, each of which
adds into its own copy; a second phase adds the copies in order. So no sum depends on the threads.
"""

from functools import reduce
from typing import NamedTuple

from castiron.backends.cpu.dots import CHUNK, PairDot, load_tile, store_tile, zero_tile
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.attention.heads import SPAN, Heads
from castiron.backends.cpu.kernels.attention.packed import Samples
from castiron.backends.cpu.kernels.attention.spans import Kept
from castiron.backends.cpu.kernels.panels import row_lines
from castiron.backends.cpu.kernels.rows import row_tasks
from castiron.backends.cpu.kernels.skeleton import Skeleton, Specs
from castiron.backends.cpu.llvm import (
    CACHE_LINE,
    F32,
    I8,
    Index,
    Pointer,
    Value,
    Variable,
    ceil_div,
    first_lanes,
    fma,
    join,
    loop,
    minimum,
    select,
    stack,
    vectors,
    when,
)
from castiron.backends.cpu.vector_math import LOG2_E, exp2, narrow
from castiron.ir import dtypes
from castiron.ir.dims import round_up
from castiron.ir.graph import Result
from castiron.ir.schedule import Kernel
from castiron.primitives import SelfAttentionGradient

_CREWS = 4
_BATCH_ROWS = 96  # Rows whose parts of the keys' and values' gradients are added at once.


class _Operand(NamedTuple):
    """A matrix on the stack, with its bytes from row to row and from step to step of a product."""

    start: Pointer
    row_bytes: int
    step_bytes: int

    def at(self, row: Index, step: Index = 0) -> Pointer:
        return self.start + (row * self.row_bytes + step * self.step_bytes)

    def below(self, row: Index) -> "_Operand":
        return self._replace(start=self.at(row))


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


class _Span:
    """One span of one key head, from `token` on. Rows are counted from that token's first."""

    def __init__(self, frame: Frame, samples: Samples, kv_head: Value, token: Value) -> None:
        self.frame, self.samples, self.kv_head, self.token = frame, samples, kv_head, token
        self.incoming, self.result, self.log_sums, *_ = frame.kernel.nodes[0].inputs
        self.heads, self.dot, self.lanes = heads, dot, _ = samples.heads, samples.dot, frame.isa.lanes

        def panels() -> _Operand:
            return _Operand(stack(I8, SPAN * samples.row_bytes), samples.row_bytes, heads.tile_width * dot.right_bytes)

        def across(rows: int) -> _Operand:
            return _Operand(stack(I8, rows * samples.value_bytes), 0, samples.value_bytes * dot.run)

        def by_row(rows: int, pitch: int) -> _Operand:
            return _Operand(stack(I8, rows * pitch), pitch, dot.left_bytes)

        def by_key() -> _Operand:
            step_bytes = SPAN * dot.left_bytes + CACHE_LINE
            return _Operand(stack(I8, _BATCH_ROWS // dot.run * step_bytes), dot.left_bytes, step_bytes)

        # Of the span.
        self.keys, self.values, self.keys_across = panels(), panels(), across(SPAN)
        self.d_keys, self.d_values = (stack(F32, round_up(SPAN, heads.tile_rows) * heads.padded_dim) for _ in range(2))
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
        frame, heads, samples, kv_head, token = self.frame, self.heads, self.samples, self.kv_head, self.token
        later = samples.length(token) - samples.position(token)
        keys, rows = minimum(later, SPAN), later * heads.group
        samples.across_rows(samples.lines(samples.keys, kv_head, token, keys), self.keys.start)
        samples.across_rows(samples.lines(samples.values, kv_head, token, keys), self.values.start)
        samples.across_values(samples.lines(samples.keys, kv_head, token, keys), self.keys_across.start)
        for index in loop(0, ceil_div(keys, heads.tile_rows) * heads.tile_rows * heads.padded_dim, self.lanes):
            for sums in (self.d_keys, self.d_values):
                (sums + index).store((F32 * self.lanes)(0))

        for first in loop(0, rows, _BATCH_ROWS):
            self._load_batch(first, minimum(rows - first, _BATCH_ROWS))
            self._take_batch(first, minimum(rows - first, _BATCH_ROWS))

        _, d_keys, d_values = frame.kernel.nodes[0].outputs
        for name, sums, factor in ((d_keys, self.d_keys, samples.op.scale), (d_values, self.d_values, 1.0)):
            for key in loop(keys) if name in frame.kernel.writes else ():
                for offset, mask in vectors(heads.head_dim, self.lanes):
                    total = (sums + key * heads.padded_dim + offset).load(self.lanes) * factor
                    frame.store(name, token + key, kv_head * heads.head_dim + offset, total, mask)

    def _visible(self, row: Value) -> Value:
        return minimum(row // self.heads.group + 1, SPAN)

    def _load_batch(self, first: Value, count: Value) -> None:
        frame, heads, dtype = self.frame, self.heads, self.dot.dtype
        for index in loop(count):
            row, along = self.token * heads.group + first + index, Variable((F32 * self.lanes)(0))
            heads.prepare(self.samples.queries, self.kv_head, row, self.queries.at(index))
            heads.prepare(self.incoming, self.kv_head, row, self.d_outputs.at(index))
            for _, place, mask in heads.pieces(self.kv_head, row):
                incoming, result = (frame.load(name, *place, mask) for name in (self.incoming, self.result))
                along.value = fma(incoming, result, along.value)
            token, head = heads.locate(self.kv_head, row)
            self.logs[index], self.alongs[index] = frame.row(self.log_sums, token)[head] * LOG2_E, along.value.sum()
        for rows, target in ((self.queries, self.queries_across), (self.d_outputs, self.d_outputs_across)):
            lines = row_lines(heads.isa, rows.start, dtype, rows.row_bytes // dtype.nbytes(1), count, heads.head_dim)
            self.samples.across_values(lines, target.start)

    def _take_batch(self, first: Value, count: Value) -> None:
        heads, dim, keys = self.heads, self.heads.padded_dim, self._visible(first + count - 1)
        for top in loop(0, count, heads.tile_rows):
            seen = minimum(self._visible(first + top + heads.tile_rows - 1), keys)
            for key in loop(0, seen, heads.tile_width):
                for sums, rows, panels in (
                    (self.scores, self.queries, self.keys),
                    (self.d_weights, self.d_outputs, self.values),
                ):
                    _multiply(
                        heads, sums + key, SPAN, heads.tile_width, rows.below(top), panels.below(key), heads.head_dim
                    )
            self._differentiate(first, top, count, keys)
            _multiply(heads, self.d_queries, dim, dim, self.d_scores, self.keys_across, seen)
            self._add_to_crew(first + top, minimum(count - top, heads.tile_rows))
        for sums, left, right in (
            (self.d_values, self.weights_by_key, self.d_outputs_across),
            (self.d_keys, self.d_scores_by_key, self.queries_across),
        ):
            for key in loop(0, keys, heads.tile_rows):
                _multiply(heads, sums + key * dim, dim, dim, left.below(key), right, count, add=True)

    def _differentiate(self, first: Value, top: Value, count: Value, keys: Value) -> None:
        """Go back through softmax and dropout for one tile, in as many rows at a time as a step of a product takes."""
        heads, dot, samples = self.heads, self.dot, self.samples
        span = samples.position(self.token) // SPAN
        kept = samples.draw(self.kv_head, self.token, span, first + top) if samples.op.draw else None
        for step in loop(0, heads.tile_rows, dot.run):
            rows = [step + each for each in range(dot.run)]
            visible = [select(top + row < count, self._visible(first + top + row), 0) for row in rows]
            for start in loop(0, minimum(keys + heads.tile_rows, SPAN), CHUNK):
                weights, d_scores = [], []
                for row, limit in zip(rows, visible, strict=True):
                    pairs = [self._at(top, row, start + i, limit, kept) for i in range(0, CHUNK, self.lanes)]
                    dot.prepare([pair[1] for pair in pairs], self.d_scores.at(row, start // dot.run))
                    weights.append(narrow(heads.isa, join([pair[0] for pair in pairs]), dot.dtype))
                    d_scores.append(narrow(heads.isa, join([pair[1] for pair in pairs]), dot.dtype))
                for target, chunks in ((self.weights_by_key, weights), (self.d_scores_by_key, d_scores)):
                    target.at(start, (top + step) // dot.run).store(reduce(Value.interleave, chunks))

    def _at(self, top: Value, row: Value, key: Value, visible: Value, kept: Kept | None) -> tuple[Value, Value]:
        """A vector of weights, and of score gradients. Both are zero where the row cannot see."""
        op, lanes = self.samples.op, self.lanes
        score, d_weight = ((each + row * SPAN + key).load(lanes) for each in (self.scores, self.d_weights))
        exponent = fma(score, op.scale * LOG2_E, -self.logs[top + row])
        weight = probability = exp2(exponent, coarse=isinstance(self.dot, PairDot))
        if op.draw and kept:
            weight, d_weight = (select(kept(row, key), each * op.draw.scale, 0.0) for each in (weight, d_weight))
        seen = first_lanes(visible - key, lanes)
        return select(seen, weight, 0.0), select(seen, probability * (d_weight - self.alongs[top + row]), 0.0)

    def _add_to_crew(self, first: Value, count: Value) -> None:
        frame, heads, (copies,) = self.frame, self.heads, self.frame.kernel.scratch
        span = self.samples.position(self.token) // SPAN
        own = span % _CREWS * self.samples.tokens
        for row in loop(count):
            for offset, (token, column), mask in heads.pieces(self.kv_head, self.token * heads.group + first + row):
                total = Variable((self.d_queries + row * heads.padded_dim + offset).load(self.lanes))
                with when(span >= _CREWS):
                    total.value += frame.load(copies, own + token, column, mask)
                frame.store(copies, own + token, column, total.value, mask)


def _samples(frame: Frame) -> Samples:
    (node,) = frame.kernel.nodes
    assert isinstance(node.op, SelfAttentionGradient)
    return Samples(frame, node.op.forward, node.inputs[3:])


def take_spans(frame: Frame) -> None:
    samples = _samples(frame)
    for task in frame.tasks(samples.tokens * samples.heads.kv_heads):
        kv_head, token = task // samples.tokens, task % samples.tokens
        position = samples.position(token)
        with when((position % SPAN).eq(0) & (position < _CREWS * SPAN)):
            for first in loop(token, token - position + samples.length(token), _CREWS * SPAN):
                _Span(frame, samples, kv_head, first).run()


def add_crews(frame: Frame) -> None:
    samples, d_queries, (copies,) = _samples(frame), frame.kernel.nodes[0].outputs[0], frame.kernel.scratch
    width, wanted = frame.forms[d_queries].width, d_queries in frame.kernel.writes
    for token in row_tasks(frame, samples.tokens * wanted, width):
        crews = minimum(samples.position(token) // SPAN + 1, _CREWS)
        for column, mask in vectors(width, frame.isa.lanes) if wanted else ():
            total = Variable(frame.load(copies, token, column, mask))
            for crew in loop(1, crews):
                total.value += frame.load(copies, crew * samples.tokens + token, column, mask)
            frame.store(d_queries, token, column, total.value * samples.op.scale, mask)


def _scratch(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Result]:
    tokens, width = specs[kernel.nodes[0].inputs[0]].shape
    return {"crews": Result((_CREWS * tokens, width), dtypes.F32)}


SKELETON = Skeleton((take_spans, add_crews), _scratch)
