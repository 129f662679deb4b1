"""Attention within packed samples. A task packs each span of keys as it comes to it, so no seam can change a bit."""

from collections.abc import Sequence
from functools import partial

from castiron.backends.cpu.dots import PairDot, WideningDot, dot_for
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.attention.heads import SPAN, Heads
from castiron.backends.cpu.kernels.attention.spans import Block, Kept, Operands
from castiron.backends.cpu.kernels.dropout import draw_words, kept_lanes
from castiron.backends.cpu.kernels.panels import Lines, Packer, row_lines
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.cpu.llvm import I8, I32, I64, Pointer, Value, constants, intrinsic, loop, minimum, stack, when
from castiron.backends.cpu.vector_math import LOG2_E
from castiron.ir import dtypes
from castiron.ir.buffers import Panels
from castiron.ir.dims import round_up
from castiron.primitives import SelfAttention

_BLOCK_VALUES = 16384  # Of the queries that share the cost of packing a span.
_WORDS = SPAN // 32


class Samples:
    """What forward and backward share."""

    def __init__(self, frame: Frame, op: SelfAttention, inputs: Sequence[str]) -> None:
        self.frame, self.op = frame, op
        self.queries, self.keys, self.values, self._positions, self._lengths, self._samples, self._key = inputs
        dot = dot_for(frame.isa, op.dtype)
        self.dot = dot if isinstance(dot, PairDot) else WideningDot(frame.isa, dtypes.F32)
        counts = (frame.forms[name].width // op.head_dim for name in (self.queries, self.keys))
        self.heads, self.tokens = Heads(frame, self.dot, op.head_dim, *counts), frame.length(self.queries)
        self.row_bytes = self.dot.dtype.nbytes(round_up(op.head_dim, self.dot.run))  # In `across_rows`.
        self.value_bytes = self.dot.dtype.nbytes(self.heads.padded_dim)  # In `across_values`.
        self._bits = stack(I32, round_up(self.heads.tile_rows * _WORDS, frame.isa.lanes))

    def position(self, token: Value) -> Value:
        return self.frame[self._positions][token].to(I64)

    def length(self, token: Value) -> Value:
        return self.frame[self._lengths][token].to(I64)

    def lines(self, name: str, kv_head: Value, token: Value, count: Value) -> Lines:
        """One head of `count` tokens."""
        frame, form = self.frame, self.frame.forms[name]
        start = frame.row(name, token) + kv_head * self.op.head_dim
        return row_lines(frame.isa, start, form.dtype, form.width, count, self.op.head_dim)

    def across_rows(self, lines: Lines, target: Pointer) -> None:
        """Pack for a product that sums over a head's values, as scores do."""
        Packer(self.frame.isa, lines, False, target, self.dot.dtype, Panels(self.heads.tile_width, self.dot.run)).pack()

    def across_values(self, lines: Lines, target: Pointer) -> None:
        """Pack for a product that sums over the lines."""
        Packer(self.frame.isa, lines, True, target, self.dot.dtype, Panels(self.heads.padded_dim, self.dot.run)).pack()

    def draw(self, kv_head: Value, token: Value, span: Value, top: Value) -> Kept:
        """Dropout for a tile in a span. `top` is its first row, counted from the first row of `token`."""
        assert self.op.draw
        frame, heads, lanes = self.frame, self.heads, self.frame.isa.lanes
        for first in loop(0, heads.tile_rows * _WORDS, lanes):
            index = constants(I32, range(lanes)) + first.to(I32)
            ahead, head = heads.locate(kv_head.to(I32), index // _WORDS + top.to(I32))
            rows = head * frame[self._lengths][token] + frame[self._positions][token] + ahead
            words = index % _WORDS + (span * _WORDS).to(I32)
            (self._bits + first).store(
                draw_words(frame, self.op.draw, words, rows, frame[self._samples][token], frame[self._key])
            )
        return lambda row, key: kept_lanes(self._bits[row * _WORDS + key // 32], key, lanes)


def attend(frame: Frame) -> None:
    (node,) = frame.kernel.nodes
    assert isinstance(node.op, SelfAttention)
    op, (output, log_sums), samples = node.op, node.outputs, Samples(frame, node.op, node.inputs)
    heads, block = samples.heads, Block(samples.heads, op.scale, _BLOCK_VALUES)
    keys, values = stack(I8, SPAN * samples.row_bytes), stack(I8, SPAN * samples.value_bytes)
    for task in frame.tasks(heads.kv_heads * samples.tokens):
        token, kv_head = task // heads.kv_heads, task % heads.kv_heads
        position = samples.position(token)
        with when((position % block.tokens).eq(0)):
            count = minimum(samples.length(token) - position, block.tokens)
            block.load(samples.queries, kv_head, token, count, position)
            for span in loop(position // SPAN + 1):
                seen = token - position + span * SPAN, minimum(position + count - span * SPAN, SPAN)
                samples.across_rows(samples.lines(samples.keys, kv_head, *seen), keys)
                samples.across_values(samples.lines(samples.values, kv_head, *seen), values)
                operands = Operands(
                    lambda key: keys + key * samples.row_bytes,
                    lambda key: values + key * samples.value_bytes,
                    samples.value_bytes,
                    draw=partial(samples.draw, kv_head, token, span) if op.draw else None,
                )
                block.attend(span, operands, block.place_for(span))
                block.merge(span)
            for row in loop(block.rows):
                merged, partials = block.merged + row * block.partials.size, block.partials
                partials.finish(merged, output, kv_head, block.first_row + row, op.draw.scale if op.draw else 1.0)
                if log_sums in frame.kernel.writes:
                    at, head = heads.locate(kv_head, block.first_row + row)
                    frame.row(log_sums, at)[head] = merged[partials.peak] / LOG2_E + intrinsic(
                        "log", merged[partials.total]
                    )


SKELETON = Skeleton((attend,))
