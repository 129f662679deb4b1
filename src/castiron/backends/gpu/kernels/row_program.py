"""Runs row-wise nodes on a tile. Prologues, epilogues and plain row kernels are all this."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from castiron.backends.gpu.frame import Frame, masked_load
from castiron.backends.gpu.kernels.dropout import kept_in_tile
from castiron.backends.gpu.maths import evaluate, evaluate_for, narrow, widen
from castiron.backends.gpu.source import Term, Value, split, tl
from castiron.backends.gpu.tile import Tile
from castiron.ir.graph import Node
from castiron.primitives import (
    PAGE_TOKENS,
    SCALAR,
    AddRows,
    CacheWrite,
    Dropout,
    Map,
    Normalize,
    NormalizeGradient,
    Pack,
    Rope,
)  # fmt: skip


def turned_head(nodes: Iterable[Node]) -> int:
    """The size of the heads that these nodes turn, or 0."""
    (size,) = {node.op.head_dim for node in nodes if isinstance(node.op, Rope)} or {0}
    return size


def normalized_head(nodes: Iterable[Node]) -> int:
    """The size of the heads that these nodes normalise, or 0."""
    ops = (node.op.forward if isinstance(node.op, NormalizeGradient) else node.op for node in nodes)
    (size,) = {op.head_dim for op in ops if isinstance(op, Normalize)} or {0}
    return size


class RowProgram:
    """The values of `nodes` in a tile, which must hold just the rows or the heads that any node normalises."""

    def __init__(self, frame: Frame, nodes: Sequence[Node], tile: Tile) -> None:
        self._frame, self._nodes, self._tile = frame, nodes, tile
        self._makers = {name: node for node in nodes for name in node.outputs}
        self._exact: dict[str, Term] = {}  # Before they are rounded to their buffers' types.
        self._known: dict[str, Term] = {}
        self._fetched: dict[str, Callable[[], Value]] = {}
        self._slots: dict[tuple[str, ...], Value] = {}
        self._turns: dict[str, list[Value]] = {}
        self._normalized: dict[tuple[str, Normalize], tuple[Value, Value]] = {}

    def give(self, values: Mapping[str, Term]) -> None:
        """Values that are at hand already, such as a product's sums."""
        self._exact.update(values)

    def load_inputs(self, only_steady: bool) -> None:
        """Ask for them now, so that they arrive while other work runs."""
        frame = self._frame

        def ready(name: str) -> bool:
            return name in (frame.steady if only_steady else frame.kernel.reads)

        for node in self._nodes:
            if isinstance(node.op, CacheWrite) and all(map(ready, node.inputs[2:])):
                self._slot(*node.inputs[2:])
            if isinstance(node.op, Rope) and ready(node.inputs[1]):
                self._cos_and_sin(node)
            for name in filter(
                ready, node.inputs if isinstance(node.op, Map | Normalize | NormalizeGradient | Pack) else ()
            ):
                self._fetch(name)

    def _fetch(self, name: str) -> Callable[[], Value]:
        if name not in self._fetched:
            if self._frame.forms[name].shape == SCALAR:
                scalar = tl.load(self._frame[name]).to(tl.float32)
                self._fetched[name] = lambda: scalar
            else:
                self._fetched[name] = self._frame.fetch(name, self._repeated(name))
        return self._fetched[name]

    def _repeated(self, name: str) -> Tile:
        """The tile within a vector that may be shorter than the row."""
        forms, columns = self._frame.forms, self._tile.columns
        beside = (each for node in self._nodes if name in node.inputs for each in node.inputs)
        if len(forms[name].shape) > 1 or all(forms[each].width <= forms[name].width for each in beside):
            return self._tile
        return self._tile._replace(columns=columns._replace(indices=columns.indices % forms[name].width, reach=0))

    def value(self, name: str) -> Term:
        if name not in self._known:
            frame, form = self._frame, self._frame.forms[name]
            if name in self._makers or name in self._exact:
                value = self._unrounded(name)
                if isinstance(value, Value):
                    value = widen(frame.target, narrow(frame.target, value, form.dtype), form.dtype)
            else:
                value = self._fetch(name)()
            self._known[name] = value
        return self._known[name]

    def whole(self, name: str) -> Value:
        return tl.broadcast_to(self.value(name), self._tile.shape)

    def unrounded(self, name: str) -> Value:
        return tl.broadcast_to(self._unrounded(name), self._tile.shape)

    def store(self) -> None:
        """Write this tile of everything that must be left in memory, except sums down the columns."""
        frame = self._frame
        for name in dict.fromkeys([*self._exact, *self._makers]):
            node = self._makers.get(name)
            if node and isinstance(node.op, CacheWrite):
                self._write_cache(node)
            elif (name in frame.kernel.writes or name in frame.scratch) and not (node and isinstance(node.op, AddRows)):
                frame.store(name, self._tile, self.unrounded(name))

    def terms(self, node: Node) -> Value:
        """What an `AddRows` adds, with zeros in rows that do not exist."""
        assert isinstance(node.op, AddRows)
        # A bias's gradient is summed before it is rounded, which costs less and is closer.
        fresh = not node.op.formula.steps and (node.inputs[1] in self._makers or node.inputs[1] in self._exact)
        operands = [self.unrounded(node.inputs[1])] if fresh else map(self.whole, node.inputs[1:])
        (terms,) = evaluate(node.op.formula, *operands)
        return terms if self._tile.rows.live is None else tl.where(self._tile.rows.live, terms, 0.0)

    def _unrounded(self, name: str) -> Term:
        if name not in self._exact:
            node = self._makers[name]
            self._exact.update(zip(node.outputs, self._compute(node), strict=True))
        return self._exact[name]

    def _compute(self, node: Node) -> Sequence[Term]:
        op, x = node.op, node.inputs[0]
        if isinstance(op, Map):
            dtype = self._frame.forms[node.outputs[0]].dtype
            return evaluate_for(self._frame.target, dtype, op.formula, *map(self.value, node.inputs))
        if isinstance(op, Dropout):
            return [tl.where(kept_in_tile(self._frame, node.inputs[1], self._tile), self.whole(x) * op.scale, 0.0)]
        if isinstance(op, Rope):
            return [self._rotate(op, self.whole(x), self._cos_and_sin(node))]
        if isinstance(op, Normalize):
            return self._normalize(op, x)[:1]
        if isinstance(op, NormalizeGradient):
            normalized, inverse_deviation = self._normalize(op.forward, x)
            incoming = self.whole(node.inputs[1])
            along = self._mean(incoming * normalized, x)
            centered = incoming - self._mean(incoming, x) if op.forward.centered else incoming
            return [(centered - normalized * along) * inverse_deviation]
        assert isinstance(op, Pack)
        return [self.value(x)]

    def _mean(self, values: Value, like: str) -> Value:
        inside = self._tile.columns.inside(self._frame.forms[like].width)
        width = normalized_head(self._nodes) or self._frame.forms[like].width
        return tl.sum(values if inside is None else tl.where(inside, values, 0.0), 1)[:, None] * (1 / width)

    def _normalize(self, op: Normalize, name: str) -> tuple[Value, Value]:
        """Also gives the inverse deviation."""
        if (name, op) not in self._normalized:
            x = self.whole(name)
            x = x - self._mean(x, name) if op.centered else x
            inverse_deviation = tl.rsqrt(self._mean(x * x, name) + op.epsilon)
            self._normalized[name, op] = x * inverse_deviation, inverse_deviation
        return self._normalized[name, op]

    def _run_of_pairs(self, op: Rope) -> int:
        """How many first halves lie side by side in the tile."""
        columns = self._tile.columns
        return (columns.size if columns.first is None else op.head_dim) // 2

    def _cos_and_sin(self, node: Node) -> list[Value]:
        """Each is [rows, 1, run of pairs]."""
        assert isinstance(node.op, Rope)
        (rows, columns), turns, half = self._tile[:2], node.inputs[1], node.op.head_dim // 2
        if turns not in self._turns:
            pairs = tl.arange(0, self._run_of_pairs(node.op))[None, :]
            if columns.first is None:
                pairs = (columns.first_pair + pairs) % half
            addresses = self._frame.row(turns, rows.indices) + pairs
            self._turns[turns] = [masked_load(addresses + start, rows.live)[:, None, :] for start in (0, half)]
        return self._turns[turns]

    def _rotate(self, op: Rope, x: Value, cos_and_sin: list[Value]) -> Value:
        (rows, columns), run = self._tile.shape, self._run_of_pairs(op)
        halves = split(tl.permute(tl.reshape(x, [rows, columns // (2 * run), 2, run]), [0, 1, 3, 2]))
        rotated = tl.join(*evaluate(op.formula, *halves, *cos_and_sin))
        return tl.reshape(tl.permute(rotated, [0, 1, 3, 2]), self._tile.shape)

    def _slot(self, *places: str) -> Value:
        if places not in self._slots:
            frame, rows = self._frame, self._tile.rows
            position, seat = (masked_load(frame[name] + rows.indices, rows.live) for name in places[:2])
            page = masked_load(frame.row(places[2], seat) + position // PAGE_TOKENS, rows.live)
            self._slots[places] = page * PAGE_TOKENS + position % PAGE_TOKENS
        return self._slots[places]

    def _write_cache(self, node: Node) -> None:
        frame, (values, cache, *places), columns = self._frame, node.inputs, self._tile.columns.indices
        form = frame.forms[cache]
        slots = (columns // form.width).to(tl.int64) * frame.length(cache, 1) + self._slot(*places)
        stored = narrow(frame.target, self.whole(values), form.dtype)
        inside = self._tile.inside(frame.forms[values].width)
        tl.store(frame.row(cache, slots) + columns % form.width, stored, mask=inside)
