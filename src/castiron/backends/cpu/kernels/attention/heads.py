"""The rows that attention works on. A row is one query head of one token; a key head's rows go token by token."""

from collections.abc import Iterator
from typing import NamedTuple

from castiron.backends.cpu.dots import CHUNK, Dot
from castiron.backends.cpu.frame import Frame, Row
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.llvm import I64, Index, Pointer, Value, clamp, first_lanes, vectors
from castiron.ir.dims import round_up
from castiron.primitives import Band

SPAN = 256  # Keys that are taken together. Spans start at multiples of this within a sequence.

Range = tuple[Value, Value]


def lanes_within(keys: Range, first: Value, lanes: int) -> Value:
    """A mask for the vector from `first` on."""
    inside = first_lanes(keys[1] - first, lanes)
    return inside if keys[0] == I64(0) else inside & ~first_lanes(keys[0] - first, lanes)


def tile_vectors(isa: Isa) -> int:
    return 4 if isa.accumulators >= 24 else 2


class Sight(NamedTuple):
    """Which keys of a sequence its queries see. Both count from the sequence's start."""

    band: Band
    queries: Index
    keys: Index

    def keys_of(self, query: Value, first: Index = 0, count: Index | None = None) -> Range:
        """A range within `count` keys, counted from their `first`."""
        own, most = query + self.keys - self.queries - first, self.keys - first
        return _around(own, self.band.before, self.band.after, most if count is None else clamp(most, 0, count))

    def queries_of(self, key: Value) -> Range:
        return _around(key + self.queries - self.keys, self.band.after, self.band.before, self.queries)


def _around(own: Value, before: int | None, after: int | None, most: Index) -> Range:
    start = I64(0) if before is None else clamp(own - before, 0, most)
    return start, I64(most) if after is None else clamp(own + after + 1, 0, most)


class Heads:
    """`batch` is set for operands of [batch, heads, tokens, head_dim]. Others are [tokens, heads * head_dim]."""

    batch: Value | None = None

    def __init__(self, frame: Frame, dot: Dot, head_dim: int, heads: int, kv_heads: int) -> None:
        self.frame, self.isa, self.lanes, self.dot = frame, frame.isa, frame.isa.lanes, dot
        self.head_dim, self.kv_heads, self.group = head_dim, kv_heads, heads // kv_heads
        self.padded_dim = round_up(head_dim, self.lanes)
        self.vectors = tile_vectors(self.isa)
        self.tile_rows, self.tile_width = dot.tile_rows(self.vectors), self.vectors * self.lanes
        self.left_pitch = round_up(head_dim, CHUNK) // dot.run * dot.left_bytes  # Of a prepared row.

    def locate(self, kv_head: Value, row: Value) -> tuple[Value, Value]:
        """A row's token and head."""
        return row // self.group, kv_head * self.group + row % self.group

    def place(self, token: Value, head: Value, offset: Index = 0) -> tuple[Row, Index]:
        return (token, head * self.head_dim + offset) if self.batch is None else ((self.batch, head, token), offset)

    def note(self, name: str, token: Value, head: Value) -> Pointer:
        """In a buffer with one value for each row."""
        return self.frame.element(name, *((token, head) if self.batch is None else ((self.batch, head), token)))

    def pieces(self, kv_head: Value, row: Value) -> Iterator[tuple[Index, tuple[Row, Index], Value | None]]:
        """Walk a row's values: the offset in the head, the place, and a mask."""
        token, head = self.locate(kv_head, row)
        for offset, mask in vectors(self.head_dim, self.lanes):
            yield offset, self.place(token, head, offset), mask

    def prepare(self, name: str, kv_head: Value, row: Value, target: Pointer) -> None:
        """Copy a row of a matrix, as a left operand."""
        token, head = self.locate(kv_head, row)
        for first in range(0, self.head_dim, CHUNK):
            masks = {i: first_lanes(self.head_dim - i, self.lanes) for i in range(first, first + CHUNK, self.lanes)}
            chunk = [self.frame.load(name, *self.place(token, head, i), mask) for i, mask in masks.items()]
            self.dot.prepare(chunk, target + self.dot.left_size(first))
