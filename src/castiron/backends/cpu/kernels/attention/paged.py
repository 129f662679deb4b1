"""Attention over the paged cache.

A step of many tokens merges its spans as it goes. A step of few spreads them over the threads, and merges in a
second phase. Both give the same bits.
"""

from functools import partial

from castiron.backends.cpu.dots import Dot, WideningDot, dot_for
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.attention.heads import SPAN, Heads, Sight, tile_vectors
from castiron.backends.cpu.kernels.attention.spans import Block, Operands, Partials, partial_size
from castiron.backends.cpu.kernels.skeleton import Skeleton, Specs
from castiron.backends.cpu.llvm import (
    F32,
    I8,
    I64,
    Index,
    Pointer,
    Value,
    Variable,
    loop,
    maximum,
    minimum,
    repeat_while,
    select,
    when,
)
from castiron.backends.cpu.vector_math import LOG2_E
from castiron.ir import dtypes
from castiron.ir.buffers import Panels
from castiron.ir.dims import fixed
from castiron.ir.dtypes import DType
from castiron.ir.graph import Result
from castiron.ir.schedule import Kernel
from castiron.primitives import PAGE_TOKENS, Attention

_FEW_TOKENS = 8
_BLOCK_VALUES = 8192  # Of the queries that one task takes past the keys.
_UNENDING = 2**40


def _cache_dot(isa: Isa, dtype: DType, head_dim: int) -> Dot:
    return WideningDot(isa, dtype) if head_dim % 2 else dot_for(isa, dtype)


class _Step:
    """What the two phases share."""

    def __init__(self, frame: Frame) -> None:
        (node,) = frame.kernel.nodes
        assert isinstance(node.op, Attention)
        self.scale, self.sight = node.op.scale, Sight(node.op.band, _UNENDING, _UNENDING)
        self.queries, self.keys, self.values, positions, seats, self.page_table, _ = node.inputs
        self.frame, self.output, self.positions, self.seats = frame, node.outputs[0], frame[positions], frame[seats]
        cache = frame.forms[self.keys]
        heads = frame.forms[self.queries].width // cache.width
        dot = _cache_dot(frame.isa, cache.dtype, cache.width)
        self.heads, self.tokens = (
            Heads(frame, dot, cache.width, heads, fixed(cache.shape[0])),
            frame.length(self.queries),
        )
        self.partials = Partials(self.heads)
        longest = Variable(1)
        for token in loop(select(self.tokens <= _FEW_TOKENS, self.tokens, 0)):
            longest.value = maximum(longest.value, self.spans_seen(token))
        self.shared_spans = longest.value  # Above 1 if spans are spread over the threads.

    def position(self, token: Index) -> Value:
        return self.positions[token].to(I64)

    def spans_seen(self, token: Value) -> Value:
        return self.position(token) // SPAN + 1

    def first_span(self, token: Value) -> Value:
        return self.sight.keys_of(self.position(token))[0] // SPAN

    def shared_partial(self, kv_head: Value, span: Index, row: Value) -> Pointer:
        rows = (kv_head * self.shared_spans + span) * self.tokens * self.heads.group + row
        return self.frame[self.frame.kernel.scratch[0]] + rows * self.partials.size

    def operands(self, kv_head: Value, token: Value, span: Value) -> Operands:
        frame, key_bytes = self.frame, self.heads.dot.dtype.nbytes(self.heads.head_dim)
        pages = frame.row(self.page_table, self.seats[token].to(I64)) + span * (SPAN // PAGE_TOKENS)

        def find(cache: str, key: Value) -> Pointer:
            slot = pages[key // PAGE_TOKENS].to(I64) * PAGE_TOKENS + key % PAGE_TOKENS
            return frame[cache].cast(I8) + (kv_head * frame.length(cache, 1) + slot) * key_bytes

        # Keys and values take turns, in runs too short for the hardware to get ahead of.
        return Operands(partial(find, self.keys), partial(find, self.values), key_bytes, PAGE_TOKENS * key_bytes)


def attend(frame: Frame) -> None:
    step = _Step(frame)
    block, shared = Block(step.heads, step.scale * LOG2_E, _BLOCK_VALUES), step.shared_spans > 1

    def continues(token: Value) -> Value:
        same_sequence = step.seats[token].eq(step.seats[maximum(token - 1, 0)])
        return (token > 0) & same_sequence & (step.position(token) % block.tokens > 0)

    def block_size(token: Value) -> Value:
        end = Variable(token + 1)
        with repeat_while(lambda: (end.value < step.tokens) & continues(minimum(end.value, step.tokens - 1))):
            end.value += 1
        return end.value - token

    for task in frame.tasks(step.heads.kv_heads * step.tokens * step.shared_spans):
        lane, only_span = task // step.shared_spans, task % step.shared_spans
        kv_head, token = lane // step.tokens, lane % step.tokens
        first = select(shared, only_span, step.first_span(token))
        with when(~continues(token) & (first >= step.first_span(token)) & (first < step.spans_seen(token))):
            block.load(step.queries, kv_head, token, block_size(token), step.position(token), step.sight)
            for span in loop(first, select(shared, only_span + 1, step.spans_seen(token))):
                places = step.shared_partial(kv_head, span, block.first_row), block.place_for(span)
                block.attend(
                    span,
                    step.operands(kv_head, token, span),
                    Pointer(select(shared, *(each.address for each in places)), F32),
                )
                with when(~shared):
                    block.merge(span)
            for row in loop(select(shared, 0, block.rows)):
                step.partials.finish(
                    block.merged + row * step.partials.size, step.output, kv_head, block.first_row + row
                )


def merge_spans(frame: Frame) -> None:
    step = _Step(frame)
    for task in frame.tasks(select(step.shared_spans > 1, step.tokens * step.heads.kv_heads, 0)):
        kv_head, token = task // step.tokens, task % step.tokens
        rows = token * step.heads.group, (token + 1) * step.heads.group
        first = step.first_span(token)
        for span in loop(first + 1, step.spans_seen(token)):
            for row in loop(*rows):
                step.partials.merge(step.shared_partial(kv_head, first, row), step.shared_partial(kv_head, span, row))
        for row in loop(*rows):
            step.partials.finish(step.shared_partial(kv_head, first, row), step.output, kv_head, row)


def _scratch(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Result]:
    (node,) = kernel.nodes
    assert isinstance(node.op, Attention)
    width, head_dim = (fixed(specs[name].shape[-1]) for name in node.inputs[:2])
    spans = (node.op.keys + (SPAN - 1)) // SPAN
    return {"partials": Result((spans, _FEW_TOKENS * width // head_dim, partial_size(isa, head_dim)), dtypes.F32)}


def _layouts(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Panels]:
    """Scores run across keys and sum over a head's values; the output does the reverse."""
    _, keys, values, *_ = kernel.nodes[0].inputs
    run = _cache_dot(isa, specs[keys].dtype, fixed(specs[keys].shape[2])).run
    return {keys: Panels(tile_vectors(isa) * isa.lanes, run), values: Panels(run, 1)}


SKELETON = Skeleton((attend, merge_spans), _scratch, _layouts)
