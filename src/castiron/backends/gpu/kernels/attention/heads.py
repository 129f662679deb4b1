"""What all attention kernels share: tiles of one head, and the running softmax."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from castiron.backends.gpu.frame import Code, Frame, Tasks
from castiron.backends.gpu.instructions import LOG2_E, keep_branch
from castiron.backends.gpu.maths import NEVER, dot, narrow
from castiron.backends.gpu.source import Index, Value, Variable, both, power_of_two, tl, when
from castiron.backends.gpu.target import Target
from castiron.backends.gpu.tile import Columns, Rows, Tile
from castiron.ir.dtypes import DType


class Blocking(NamedTuple):
    held: int  # The queries that a program holds, or the keys if it finds their gradients.
    streamed: int  # How many of the others it takes at once.
    warps: int
    stages: int
    crowd: int = 1

    def code(self, phase: Callable[[Tasks, "Blocking"], None]) -> Code:
        return Code(((phase, self),), self.warps, self.stages, crowd=self.crowd)


Blockings = dict[int, Blocking]  # By the most bytes in a head.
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
    scale: float

    @property
    def padded(self) -> int:
        return max(power_of_two(self.size), 16)

    @property
    def sharpness(self) -> float:
        """Turns a product of q and k into a power of two."""
        return self.scale * LOG2_E

    def blocking(self, table: Blockings) -> Blocking:
        """Products in f32 hold several copies of each factor."""
        weight = self.padded * self.dtype.item.itemsize**2 // 2
        return next((each for most, each in table.items() if weight <= most), table[max(table)])

    def tile(self, rows: Rows, head: Index) -> Tile:
        lanes = tl.arange(0, self.padded)[None, :]
        live = both(rows.live, lanes < self.size if self.size < self.padded else None)
        return Tile(rows._replace(live=live), Columns(head * self.size + lanes, self.padded, 0, head * self.size))

    def load(self, name: str, rows: Rows, head: Index = 0) -> Value:
        return self.frame.load(name, self.tile(rows, head), self.dtype)

    def dot(self, left: Value, right: Value, sums: Value | None = None) -> Value:
        return dot(self.frame.target, self.dtype, left, right, sums)

    def mix(self, weights: Value, values: Value, sums: Value) -> Value:
        return self.dot(narrow(self.frame.target, weights, self.dtype), values, sums)


class Causal(NamedTuple):
    """The positions along a tile of scores. Only a tile that is `crossed` by the diagonal has any to hide."""

    crossed: Value | None
    queries: Value
    keys: Value

    def hide(self, target: Target, scores: Value) -> Value:
        if self.crossed is None:
            return tl.where(self.keys <= self.queries, scores, NEVER)
        result = Variable(scores)
        with when(self.crossed):
            keep_branch(target)
            result.value = self._replace(crossed=None).hide(target, scores)
        return result.value

    @staticmethod
    def of(query: Value, queries: int, key: Value, keys: int, transposed: bool = False) -> "Causal":
        late, early = query - key + tl.arange(0, queries), tl.arange(0, keys)
        axes = (late[None, :], early[:, None]) if transposed else (late[:, None], early[None, :])
        return Causal(key + (keys - 1) > query, *axes)


class Softmax:
    """The weighted sum of values so far, for some queries. `peak` is in powers of two."""

    def __init__(self, heads: Heads, queries: Value, rows: int) -> None:
        self._heads, self._queries = heads, queries
        self.peak, self.total = (Variable(tl.full([rows], start, tl.float32)) for start in (NEVER, 0.0))
        self.mixed = Variable(tl.zeros([rows, heads.padded], tl.float32))

    def absorb(self, keys: Value, values: Value, causal: Causal, kept: Value | None = None) -> None:
        """Each query must see some key of the first block."""
        heads = self._heads
        scores = causal.hide(heads.frame.target, heads.dot(self._queries, tl.trans(keys)))
        peak = tl.maximum(self.peak.value, tl.max(scores, 1) * heads.sharpness)
        weights, fade = tl.exp2(tl.fma(scores, heads.sharpness, -peak[:, None])), tl.exp2(self.peak.value - peak)
        self.peak.value, self.total.value = peak, tl.fma(self.total.value, fade, tl.sum(weights, 1))
        if kept is not None:  # Given a constant zero, the compiler would choose after rounding, at half the speed.
            weights = tl.where(kept, weights, tl.minimum(fade, 0.0)[:, None])
        self.mixed.value = heads.mix(weights, values, self.mixed.value * fade[:, None])

    def result(self, scale: float = 1.0) -> Value:
        return self.mixed.value * (scale / self.total.value)[:, None]
