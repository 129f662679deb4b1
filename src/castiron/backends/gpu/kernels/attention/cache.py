"""The operands of attention over the paged cache."""

from castiron.backends.gpu.frame import Frame, masked_load
from castiron.backends.gpu.instructions import LOG2_E
from castiron.backends.gpu.kernels.attention.heads import Heads
from castiron.backends.gpu.source import Index, Value, tl
from castiron.backends.gpu.tile import Rows
from castiron.ir.dims import fixed
from castiron.primitives import PAGE_TOKENS, Attention


class Cache:
    def __init__(self, frame: Frame) -> None:
        (node,) = frame.kernel.nodes
        assert isinstance(node.op, Attention)
        self.q, self._keys, self._values, self._positions, self._seats, self._pages, self.first_rows = node.inputs
        self.frame, self.output, form = frame, node.outputs[0], frame.forms[self._keys]
        self.band = node.op.band
        self.kv_heads, count = fixed(form.shape[0]), frame.forms[self.q].width // form.width
        self.heads = Heads(frame, form.width, count, count // self.kv_heads, form.dtype, node.op.scale * LOG2_E)

    def place(self, token: Value) -> tuple[Value, Value]:
        """Its position, and the start of its sequence's list of pages."""
        position, seat = (tl.load(self.frame[name] + token) for name in (self._positions, self._seats))
        return position, self.frame.row(self._pages, seat)

    def first_step(self, position: Value, step: int) -> Index:
        """That in which the keys that a token sees begin."""
        return 0 if self.band.before is None else tl.maximum(position - self.band.before, 0) // step

    def slots(self, pages: Value, kv_head: Value, first: Value, count: int, stop: Value) -> Rows:
        """Those from position `stop` on may hold anything, and are not read."""
        positions = (first + tl.arange(0, count))[:, None]
        if count <= PAGE_TOKENS:
            page = masked_load(pages + first // PAGE_TOKENS, first < stop)
        else:
            page = masked_load(pages + positions // PAGE_TOKENS, positions < stop)
        slots = kv_head.to(tl.int64) * self.frame.length(self._keys, 1) + (page * PAGE_TOKENS + positions % PAGE_TOKENS)
        return Rows(slots, count, positions < stop)

    def load(self, slots: Rows) -> tuple[Value, Value]:
        """Their keys and values."""
        return self.heads.load(self._keys, slots), self.heads.load(self._values, slots)
