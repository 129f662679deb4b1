"""Attention without a cache. A task packs each span of keys as it comes to it, so no seam can change a bit."""

from collections.abc import Iterable, Iterator
from functools import partial

from castiron.backends.cpu.dots import PairDot, WideningDot, dot_for
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.attention.heads import SPAN, Heads, Sight
from castiron.backends.cpu.kernels.attention.sequences import Task, places_of
from castiron.backends.cpu.kernels.attention.spans import Block, Kept, Operands
from castiron.backends.cpu.kernels.dropout import draw_words, kept_lanes
from castiron.backends.cpu.kernels.panels import Lines, Packer, row_lines
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.cpu.llvm import (
    F32,
    I8,
    I32,
    Pointer,
    Value,
    constants,
    first_lanes,
    fma,
    intrinsic,
    loop,
    maximum,
    minimum,
    select,
    stack,
)
from castiron.backends.cpu.vector_math import LOG2_E, NEVER
from castiron.ir import dtypes
from castiron.ir.buffers import Panels
from castiron.ir.dims import round_up
from castiron.primitives import SelfAttention

_BLOCK_VALUES = 16384  # Of the queries that share the cost of packing a span.
_WORDS = SPAN // 32


class Uncached:
    """What forward and backward share. Queries and keys count from the start of the sequence that was taken last."""

    def __init__(self, frame: Frame, op: SelfAttention, inputs: tuple[str, ...]) -> None:
        self.frame, self.op, self.names = frame, op, op.named(inputs)
        dot = dot_for(frame.isa, op.dtype)
        self.dot = dot if isinstance(dot, PairDot) else WideningDot(frame.isa, dtypes.F32)
        counts = (op.heads(frame.forms[self.names[each]].shape) for each in "qk")
        self.heads = Heads(frame, self.dot, op.head_dim, *counts)
        self.places = places_of(frame, self.names, self.heads.kv_heads)
        self.sharpness = 1.0 if op.adjusted else op.scale * LOG2_E
        self.row_bytes = self.dot.dtype.nbytes(round_up(op.head_dim, self.dot.run))  # In `across_rows`.
        self.value_bytes = self.dot.dtype.nbytes(self.heads.padded_dim)  # In `across_values`.
        self._bits = stack(I32, round_up(self.heads.tile_rows * _WORDS, frame.isa.lanes))

    def take(self, tasks: Iterable[Task]) -> Iterator[Value]:
        for self.sequence, self.kv_head, number in tasks:
            self.heads.batch = self.sequence.batch
            self.sight = Sight(self.op.band, self.sequence.queries, self.sequence.keys)
            yield number

    def lines(self, operand: str, key: Value, count: Value) -> Lines:
        """Of "k" or "v"."""
        frame, name = self.frame, self.names[operand]
        start = frame.element(name, *self.heads.place(self.sequence.first_key + key, self.kv_head))
        form = frame.forms[name]
        pitch = frame.size(form.strides[-2]) if form.borrowed else form.width
        return row_lines(frame.isa, start, form.dtype, pitch, count, self.op.head_dim)

    def across_rows(self, lines: Lines, target: Pointer) -> None:
        """Pack for a product that sums over a head's values, as scores do."""
        Packer(self.frame.isa, lines, False, target, self.dot.dtype, Panels(self.heads.tile_width, self.dot.run)).pack()

    def across_values(self, lines: Lines, target: Pointer) -> None:
        """Pack for a product that sums over the lines."""
        Packer(self.frame.isa, lines, True, target, self.dot.dtype, Panels(self.heads.padded_dim, self.dot.run)).pack()

    def draw(self, query: Value, span: Value, top: Value) -> Kept:
        """Dropout for a tile in a span. `top` is its first row, counted from the first row of `query`."""
        assert self.op.draw
        heads, lanes, sequence = self.heads, self.heads.lanes, self.sequence
        earlier_heads = 0 if sequence.batch is None else sequence.batch.to(I32) * (heads.kv_heads * heads.group)
        for first in loop(0, heads.tile_rows * _WORDS, lanes):
            index = constants(I32, range(lanes)) + first.to(I32)
            ahead, head = heads.locate(self.kv_head.to(I32), index // _WORDS + top.to(I32))
            rows = (head + earlier_heads) * sequence.queries.to(I32) + query.to(I32) + ahead
            words = index % _WORDS + (span * _WORDS).to(I32)
            (self._bits + first).store(*draw_words(self.op.draw.formula, words, rows, self.places.key(sequence)))
        return lambda row, key: kept_lanes(self._bits[row * _WORDS + key // 32], key, lanes)

    def adjust(self, first_query: Value, span: Value, row: Value, first_key: Value, products: Value) -> Value:
        """Scores as powers of 2, for a row counted from the first of `first_query` and keys counted within a span."""
        frame, lanes, sequence = self.frame, self.heads.lanes, self.sequence
        assert sequence.batch is not None
        query, head = self.heads.locate(self.kv_head, first_query * self.heads.group + row)
        key, scores = span * SPAN + first_key, products * (self.op.scale * LOG2_E)
        if slopes := self.names.get("alibi_slopes"):
            ahead = constants(I32, range(lanes)) + (key - query + sequence.queries - sequence.keys).to(I32)
            scores = fma(abs(ahead.to(F32)), frame.element(slopes, sequence.batch, head).load() * -LOG2_E, scores)
        if mask := self.names.get("mask"):
            inside = first_lanes(select(query < sequence.queries, sequence.keys - key, 0), lanes)
            given = frame.load(mask, (sequence.batch, head, query), key, inside)
            scores = fma(given, LOG2_E, scores) if given.type.is_float else select(given.ne(0), scores, NEVER)
        return scores


def attend(frame: Frame) -> None:
    (node,) = frame.kernel.nodes
    assert isinstance(node.op, SelfAttention)
    op, (output, log_sums), work = node.op, node.outputs, Uncached(frame, node.op, node.inputs)
    heads, block = work.heads, Block(work.heads, work.sharpness, _BLOCK_VALUES)
    keys, values = stack(I8, SPAN * work.row_bytes), stack(I8, SPAN * work.value_bytes)
    for query in work.take(work.places.blocks(block.tokens)):
        count = minimum(work.sequence.queries - query, block.tokens)
        block.load(work.names["q"], work.kv_head, work.sequence.first_query + query, count, query, work.sight)
        first_span, stop = block.spans
        for span in loop(first_span, maximum(stop, first_span + 1)):  # Rows that see nothing need their zeros too.
            seen = span * SPAN, work.sight.keys_of(query + count - 1, span * SPAN, SPAN)[1]
            work.across_rows(work.lines("k", *seen), keys)
            work.across_values(work.lines("v", *seen), values)
            operands = Operands(
                lambda key: keys + key * work.row_bytes,
                lambda key: values + key * work.value_bytes,
                work.value_bytes,
                draw=partial(work.draw, query, span) if op.draw else None,
                adjust=partial(work.adjust, query, span) if op.adjusted else None,
            )
            block.attend(span, operands, block.place_for(span))
            block.merge(span)
        for row in loop(block.rows):
            merged, partials = block.merged + row * block.partials.size, block.partials
            partials.finish(merged, output, work.kv_head, block.first_row + row, op.draw.scale if op.draw else 1.0)
            if log_sums in frame.kernel.writes:
                log_sum = merged[partials.peak] / LOG2_E + intrinsic("log", merged[partials.total])
                heads.note(log_sums, *heads.locate(work.kv_head, block.first_row + row)).store(log_sum)


SKELETON = Skeleton((attend,))
