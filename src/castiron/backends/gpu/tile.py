"""Which part of a matrix a program works on."""

from typing import NamedTuple

from castiron.backends.gpu.source import Index, Value, both, power_of_two, tl
from castiron.ir.dims import round_up


class Rows(NamedTuple):
    indices: Value  # [count, 1]
    size: int
    live: Value | None = None  # Those that exist, if some may not.
    batch: Value | None = None  # In a buffer of [batch, heads, rows, columns].

    @staticmethod
    def span(first: Index, count: int, limit: Index) -> "Rows":
        """If `limit` is a multiple of `count`, then `first` must be one too."""
        indices = (first + tl.arange(0, count))[:, None]
        return Rows(indices, count, None if isinstance(limit, int) and limit % count == 0 else indices < limit)

    @staticmethod
    def one(index: Index) -> "Rows":
        return Rows.span(index, 1, 1)


class Columns(NamedTuple):
    indices: Value  # [1, count]
    size: int
    reach: int  # No tile of this walk has a column from here on.
    first: Index | None = None  # Unless they are scattered,
    first_pair: Index = 0  # in which case they start at this one of a row's pairs.

    @staticmethod
    def span(first: Index, count: int, width: int, head_dim: int = 0, mixed: bool = False, run: int = 0) -> "Columns":
        """With `head_dim`, both columns of every pair that RoPE turns are in one tile.

        Where a tile cannot hold whole heads, it takes a run of first halves, and then their second halves.
        If it is to be cut into slices of `run` columns, each slice does so.
        `mixed` gives a thread four neighbours of any type, as it has of f32, or they would pass between threads.
        """
        lanes = tl.max_contiguous(tl.arange(0, count), min(count, 4)) if mixed else tl.arange(0, count)
        if holds_heads(count, head_dim):
            return Columns((first + lanes)[None, :], count, round_up(width, count), first)
        half, run = head_dim // 2, min(run or count, count)
        pairs = (first + lanes // run * run) // 2 + lanes % (run // 2)
        indices = pairs // half * head_dim + pairs % half + lanes % run // (run // 2) * half
        return Columns(indices[None, :], count, width if width % count == 0 else 2 * (width + count), None, first // 2)

    @staticmethod
    def head(index: Index, head_dim: int, width: int) -> "Columns":
        """One head. Each half of it is padded by itself, with columns that lie beyond the row."""
        size, half = power_of_two(head_dim), -(-head_dim // 2)
        if size == head_dim:
            return Columns.span(index * size, size, width, mixed=True)
        pairs, sides = tl.arange(0, size) % (size // 2), tl.arange(0, size) // (size // 2)
        inside = (pairs < half) & (sides * half + pairs < head_dim)
        return Columns(tl.where(inside, index * head_dim + sides * half + pairs, width)[None, :], size, width + 1)

    def inside(self, width: int) -> Value | None:
        return self.indices < width if width < self.reach else None

    def groups(self, size: int) -> Value:
        """[1, count]: the indices of the runs of `size` columns that it covers."""
        assert self.first is not None
        indices: Value = (self.first // size + tl.arange(0, self.size // size))[None, :]
        return indices

    def as_rows(self, limit: int) -> Rows:
        indices = tl.trans(self.indices)
        return Rows(indices, self.size, indices < limit if limit < self.reach else None)


def holds_heads(columns: int, head_dim: int) -> bool:
    return not head_dim or (head_dim == power_of_two(head_dim) and head_dim <= columns)


class Tile(NamedTuple):
    rows: Rows
    columns: Columns
    outer: tuple[Index, ...] = ()  # Along any axes before these two.

    @property
    def shape(self) -> list[int]:
        return [self.rows.size, self.columns.size]

    def inside(self, width: int) -> Value | None:
        return both(self.rows.live, self.columns.inside(width))
