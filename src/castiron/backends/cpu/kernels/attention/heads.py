"""The rows that attention works on. A row is one query head of one token; a key head's rows go token by token."""

from collections.abc import Iterator

from castiron.backends.cpu.dots import CHUNK, Dot
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.llvm import Index, Pointer, Value, first_lanes, vectors
from castiron.ir.dims import round_up

SPAN = 256  # Keys that are taken together. Spans start at multiples of this within a sequence.


def tile_vectors(isa: Isa) -> int:
    return 4 if isa.accumulators >= 24 else 2


class Heads:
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

    def pieces(self, kv_head: Value, row: Value) -> Iterator[tuple[Index, tuple[Value, Value], Value | None]]:
        """Walk a row's values: the offset in the head, the place in a [tokens, width] matrix, and a mask."""
        token, head = self.locate(kv_head, row)
        for offset, mask in vectors(self.head_dim, self.lanes):
            yield offset, (token, head * self.head_dim + offset), mask

    def prepare(self, name: str, kv_head: Value, row: Value, target: Pointer) -> None:
        """Copy a row of a matrix, as a left operand."""
        token, head = self.locate(kv_head, row)
        for first in range(0, self.head_dim, CHUNK):
            masks = {i: first_lanes(self.head_dim - i, self.lanes) for i in range(first, first + CHUNK, self.lanes)}
            chunk = [self.frame.load(name, token, head * self.head_dim + i, mask) for i, mask in masks.items()]
            self.dot.prepare(chunk, target + self.dot.left_size(first))
