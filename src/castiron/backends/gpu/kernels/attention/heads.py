"""What all attention kernels share: tiles of one head, and the running softmax."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from castiron.backends.gpu.frame import Code, Frame
from castiron.backends.gpu.instructions import keep_branch
from castiron.backends.gpu.maths import dot, narrow
from castiron.backends.gpu.source import Index, Value, Variable, both, power_of_two, tl, when
from castiron.backends.gpu.target import Target
from castiron.backends.gpu.tile import Columns, Rows, Tile
from castiron.ir.dtypes import DType
from castiron.primitives import CAUSAL, LOWEST, Band


class Blocking(NamedTuple):
    held: int  # The queries that a program holds, or the keys if it finds their gradients.
    streamed: int  # How many of the others it takes at once.
    warps: int
    stages: int
    crowd: int = 1

    def code(self, phase: Callable[..., None], *options: Hashable) -> Code:
        return Code(((phase, self, *options),), self.warps, self.stages, crowd=self.crowd)


Blockings = Mapping[int, Blocking]  # By the most bytes in a head.
Roomy = Mapping[tuple[int, int], Blocking]  # Better ones for GPUs with room, by a value's bits and a head's size.
FORWARD: Blockings = {
    128: Blocking(64, 64, 4, 3, 3),
    256: Blocking(128, 64, 8, 3),
    512: Blocking(64, 32, 4, 2),
    2048: Blocking(32, 32, 8, 1),
}


@dataclass(frozen=True)
class Heads:
    frame: Frame
    size: int
    count: int
    group: int  # The query heads that share a key head.
    dtype: DType  # Of the products.
    sharpness: float  # Turns a score into a power of two.

    @property
    def padded(self) -> int:
        return max(power_of_two(self.size), 16)

    def blocking(self, table: Blockings, roomy: Roomy | None = None) -> Blocking:
        """Products in f32 hold several copies of each factor."""
        size = self.dtype.nbytes(1)
        if roomy and self.frame.target.is_roomy and (8 * size, self.padded) in roomy:
            return roomy[8 * size, self.padded]
        weight = self.padded * size**2 // 2
        return next((each for most, each in table.items() if weight <= most), table[max(table)])

    def tile(self, rows: Rows, head: Index) -> Tile:
        lanes = tl.arange(0, self.padded)[None, :]
        live = both(rows.live, lanes < self.size if self.size < self.padded else None)
        if rows.batch is not None:
            return Tile(rows._replace(live=live), Columns(lanes, self.padded, 0, 0), (rows.batch, head))
        return Tile(rows._replace(live=live), Columns(head * self.size + lanes, self.padded, 0, head * self.size))

    def load(self, name: str, rows: Rows, head: Index = 0) -> Value:
        return self.frame.load(name, self.tile(rows, head), self.dtype)

    def note(self, name: str, rows: Rows, head: Value) -> Value:
        """The addresses in a buffer with one value for each head and token."""
        if rows.batch is None:
            return self.frame.row(name, rows.indices) + head
        return self.frame.element(name, (rows.batch, head, rows.indices))

    def dot(self, left: Value, right: Value, sums: Value | None = None) -> Value:
        return dot(self.frame.target, self.dtype, left, right, sums)

    def mix(self, weights: Value, values: Value, sums: Value) -> Value:
        return self.dot(narrow(self.frame.target, weights, self.dtype), values, sums)


class Sight(NamedTuple):
    """Which keys along a tile of scores each query sees. Only a tile that is `crossed` by an edge has any to hide."""

    crossed: Value | None
    latest: Value
    keys: Value
    earliest: Value | None = None

    def hide(self, target: Target, scores: Value) -> Value:
        if self.crossed is None:
            seen = both(self.keys <= self.latest, None if self.earliest is None else self.keys >= self.earliest)
            return tl.where(seen, scores, -math.inf)
        result = Variable(scores)
        with when(self.crossed):
            keep_branch(target)
            result.value = self._replace(crossed=None).hide(target, scores)
        return result.value

    @staticmethod
    def of(
        own: Value, shape: tuple[int, int], band: Band = CAUSAL, left: Index = 0, transposed: bool = False
    ) -> "Sight":
        """`own` is the first query's own key and `left` the sequence's end, both counted from the tile's first key."""
        (queries, keys), (before, after) = shape, band
        owns, lanes = own + tl.arange(0, queries), tl.arange(0, keys)
        owns, lanes = (owns[None, :], lanes[:, None]) if transposed else (owns[:, None], lanes[None, :])

        def latest(own: Value) -> Value:
            return (
                own
                if after == 0
                else tl.cast(left - 1, tl.int32)
                if after is None
                else tl.minimum(own + after, left - 1)
            )

        if before is None:
            return Sight(latest(own) < keys - 1, latest(owns), lanes)
        return Sight((latest(own) < keys - 1) | (own + (queries - 1) > before), latest(owns), lanes, owns - before)


class Softmax:
    """The weighted sum of values so far, for some queries. `peak` is in powers of two."""

    def __init__(self, heads: Heads, queries: Value, rows: int) -> None:
        self._heads, self._queries = heads, queries
        self.peak, self.total = (Variable(tl.full([rows], start, tl.float32)) for start in (LOWEST, 0.0))
        self.mixed = Variable(tl.zeros([rows, heads.padded], tl.float32))

    def absorb(self, keys: Value, values: Value, sight: Sight) -> None:
        self.weigh(sight.hide(self._heads.frame.target, self._heads.dot(self._queries, tl.trans(keys))), values)

    def weigh(self, scores: Value, values: Value, kept: Value | None = None) -> None:
        heads = self._heads
        peak = tl.maximum(self.peak.value, tl.max(scores, 1) * heads.sharpness)
        weights, fade = tl.exp2(tl.fma(scores, heads.sharpness, -peak[:, None])), tl.exp2(self.peak.value - peak)
        self.peak.value, self.total.value = peak, tl.fma(self.total.value, fade, tl.sum(weights, 1))
        if kept is not None:  # Given a constant zero, the compiler would choose after rounding, at half the speed.
            weights = tl.where(kept, weights, tl.minimum(fade, 0.0)[:, None])
        self.mixed.value = heads.mix(weights, values, self.mixed.value * fade[:, None])

    def logs(self) -> Value:
        """[queries, 1], in powers of two."""
        return (self.peak.value + tl.log2(self.total.value))[:, None]

    def result(self, scale: float = 1.0) -> Value:
        return self.mixed.value * (scale / tl.maximum(self.total.value, 1e-30))[:, None]
