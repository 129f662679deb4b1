"""Runs row-wise nodes a vector at a time. Prologues, epilogues and plain row kernels are all this."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.dropout import kept_lanes
from castiron.backends.cpu.llvm import (
    F32,
    I64,
    Index,
    Pointer,
    Value,
    Variable,
    first_lanes,
    intrinsic,
    loop,
    select,
)  # fmt: skip
from castiron.backends.cpu.vector_math import evaluate, narrow, widen
from castiron.ir.buffers import Panels
from castiron.ir.graph import Node
from castiron.primitives import PAGE_TOKENS, SCALAR, CacheWrite, Dropout, Map, Normalize, NormalizeGradient, Rope

Known = dict[tuple[str, int], Value]  # By a buffer's name and a piece's offset.


class Piece(NamedTuple):
    """Up to a vector of columns, from `base + offset` on.

    Where nodes work on heads, `base` is the start of a period, so that `offset` tells the place within a head.
    """

    base: Index
    offset: int
    lanes: int  # The most that `mask` allows.
    mask: Value | None

    @property
    def column(self) -> Index:
        return self.base + self.offset


def _norm_of(node: Node) -> Normalize | None:
    op = node.op.forward if isinstance(node.op, NormalizeGradient) else node.op
    return op if isinstance(op, Normalize) else None


def head_sizes(frame: Frame, nodes: Iterable[Node]) -> list[int]:
    """The periods with which these nodes' work repeats along a row."""

    def sizes(node: Node) -> list[int]:
        op = _norm_of(node) or node.op
        if isinstance(op, Map):
            widths = [frame.forms[name].width for name in node.inputs]
            return [each for each in widths if 1 < each < max(widths)]
        if isinstance(op, CacheWrite):
            return [frame.forms[node.inputs[1]].width]
        return [op.head_dim] if isinstance(op, Rope | Normalize) and op.head_dim else []

    return [size for node in nodes for size in sizes(node)]


class RowProgram:
    """The values of `nodes` in one row. `given` holds rows that are at hand already, such as a product's sums."""

    def __init__(self, frame: Frame, nodes: list[Node], row: Value, given: Mapping[str, Pointer] = {}) -> None:
        self._frame, self._nodes, self._row, self._given = frame, nodes, row, given
        self._lanes = frame.isa.lanes
        self._makers = {name: node for node in nodes for name in node.outputs}
        self._heads = head_sizes(frame, nodes)
        self._statistics: dict[Node, list[Value]] = {}
        self._slots = {node: self._slot(*node.inputs[2:]) for node in nodes if isinstance(node.op, CacheWrite)}
        self._norms = {node: norm for node in nodes if (norm := _norm_of(node))}
        for node in (node for node, norm in self._norms.items() if not norm.head_dim):
            self._statistics[node] = self._measure(node, 0, frame.forms[node.inputs[0]].width)

    def pieces(self, start: Index, stop: Index, width: int) -> Iterator[Piece]:
        """Loop over some columns of a row of `width`, which must be whole vectors and heads unless they end it."""
        lanes = self._lanes
        if not self._heads:
            for column in loop(start, stop, lanes):
                yield Piece(column, 0, lanes, first_lanes(width - column, lanes) if width % lanes else None)
            return
        period = math.lcm(*self._heads)
        for base in loop(start, stop, period):
            for node in (node for node, norm in self._norms.items() if norm.head_dim):
                assert self._norms[node].head_dim == period
                self._statistics[node] = self._measure(node, base, period)
            yield from self._pieces_of_period(base)

    def _pieces_of_period(self, base: Index) -> Iterator[Piece]:
        lanes, period = self._lanes, math.lcm(*self._heads)
        halves = [node.op.head_dim // 2 for node in self._nodes if isinstance(node.op, Rope)]
        unbroken = math.gcd(*self._heads, *halves)
        for first in range(0, period, unbroken):
            for offset in range(first, first + unbroken, lanes):
                count = min(lanes, first + unbroken - offset)
                yield Piece(base, offset, count, first_lanes(count, lanes) if count < lanes else None)

    def value(self, name: str, piece: Piece, known: Known) -> Value:
        """`known` remembers the values at this piece's base, so that shared nodes are traced once."""
        if (name, piece.offset) not in known:
            isa, dtype = self._frame.isa, self._frame.forms[name].dtype
            values = self._compute(name, piece, known)
            fresh = name in self._makers or name in self._given
            known[name, piece.offset] = widen(isa, narrow(isa, values, dtype), dtype) if fresh else values
        return known[name, piece.offset]

    def store(self, start: Index, stop: Index, width: int) -> None:
        """Write these columns of everything that the kernel must leave in memory."""
        for piece in self.pieces(start, stop, width):
            self.store_piece(piece, {})

    def store_piece(self, piece: Piece, known: Known) -> None:
        """All is computed before anything is stored, so that LLVM finds what the values have in common."""
        makers = {name: self._makers.get(name) for name in self._frame.kernel.writes}
        values = {
            name: self.value(node.inputs[0], piece, known) if node in self._slots else self._compute(name, piece, known)
            for name, node in makers.items()
            if node or name in self._given
        }
        for name, each in values.items():
            if (node := makers[name]) in self._slots:
                self._write_cache(name, self._slots[node], piece, each)
            else:
                self._frame.store(name, self._row, piece.column, each, piece.mask)

    def _compute(self, name: str, piece: Piece, known: Known) -> Value:
        """Before it is rounded to its buffer's type."""
        frame, node = self._frame, self._makers.get(name)
        if name in self._given:
            return (self._given[name] + piece.column).load(self._lanes, piece.mask)
        if node is None and frame.forms[name].shape == SCALAR:
            return widen(frame.isa, frame[name][0].splat(self._lanes), frame.forms[name].dtype)
        if node is None and len(frame.forms[name].shape) == 1 and frame.forms[name].width in self._heads:
            return frame.load(name, self._row, piece.offset % frame.forms[name].width, piece.mask)
        if node is None:
            return frame.load(name, self._row, piece.column, piece.mask)
        if isinstance(node.op, Rope):
            half = node.op.head_dim // 2
            side, pair = divmod(piece.offset % node.op.head_dim, half)
            x, turns = node.inputs
            halves = (self.value(x, piece._replace(offset=piece.offset + (i - side) * half), known) for i in (0, 1))
            cos_and_sin = (frame.load(turns, self._row, pair + i * half, piece.mask) for i in (0, 1))
            return evaluate(node.op.formula, *halves, *cos_and_sin)[side]
        if isinstance(node.op, Dropout):
            assert not self._heads, "a head's pieces may straddle the words of a mask"
            x, mask = node.inputs
            kept = kept_lanes(frame.row(mask, piece.column // 32)[self._row], I64(piece.column), self._lanes)
            return select(kept, self.value(x, piece, known) * node.op.scale, 0.0)
        operands = [self.value(each, piece, known) for each in node.inputs]
        if isinstance(node.op, Map):
            return evaluate(node.op.formula, *operands)[node.outputs.index(name)]
        mean, inverse_deviation, *of_gradient = self._statistics[node]
        normalized = (operands[0] - mean) * inverse_deviation
        if isinstance(node.op, Normalize):
            return normalized
        mean_gradient, along = of_gradient
        return (operands[1] - mean_gradient - normalized * along) * inverse_deviation

    def _measure(self, node: Node, start: Index, width: int) -> list[Value]:
        """A row's or a head's mean and inverse deviation; for a gradient, also its mean and its share along them."""
        norm = self._norms[node]

        def average(term: Callable[..., Value]) -> Value:
            total = Variable((F32 * self._lanes)(0))
            for piece in self._pieces_of_period(start) if norm.head_dim else self.pieces(0, width, width):
                terms = term(*(self.value(name, piece, {}) for name in node.inputs))
                total.value += terms if piece.mask is None else select(piece.mask, terms, 0.0)
            return total.value.sum() / float(width)

        mean = average(lambda x, *_: x) if norm.centered else F32(0)
        inverse_deviation = 1.0 / intrinsic("sqrt", average(lambda x, *_: (x - mean) * (x - mean)) + norm.epsilon)
        if norm is node.op:
            return [mean, inverse_deviation]
        mean_gradient = average(lambda x, g: g) if norm.centered else F32(0)
        return [mean, inverse_deviation, mean_gradient, average(lambda x, g: g * (x - mean)) * inverse_deviation]

    def _slot(self, positions: str, seats: str, page_table: str) -> Value:
        position, seat = (self._frame[name][self._row].to(I64) for name in (positions, seats))
        return self._frame.row(page_table, seat)[position // PAGE_TOKENS].to(I64) * PAGE_TOKENS + position % PAGE_TOKENS

    def _write_cache(self, name: str, slot: Value, piece: Piece, values: Value) -> None:
        form = self._frame.forms[name]
        layout, head_dim = form.layout or Panels(1, 1), form.width
        head_start = piece.column // head_dim * self._frame.length(name, 1) * head_dim
        target = self._frame[name] + head_start + layout.position(slot, 0, head_dim)
        stored = narrow(self._frame.isa, values, form.dtype)
        for lane in range(piece.lanes):
            target[layout.position(0, piece.offset % head_dim + lane, head_dim)] = stored.lane(lane)
