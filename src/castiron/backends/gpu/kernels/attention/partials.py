"""One token's keys, split among programs. A tile's rows are the query heads of one key head."""

from castiron.backends.gpu.kernels.attention.heads import Blocking, Blockings, Heads, Softmax
from castiron.backends.gpu.source import Value, ceil_div, power_of_two, tl
from castiron.backends.gpu.tile import Rows
from castiron.primitives import LOWEST

SPLIT: Blockings = {128: Blocking(16, 128, 4, 1), 256: Blocking(16, 64, 4, 1), 2048: Blocking(16, 32, 4, 1)}
UNSPLIT: Blockings = {**SPLIT, 128: Blocking(16, 64, 4, 3), 256: Blocking(16, 64, 4, 3)}
_MOST_SPANS, _SHORTEST_SPAN, _MERGED_VALUES = 32, 128, 16384


class Partials:
    def __init__(self, heads: Heads) -> None:
        self._frame, self._heads, self.group = heads.frame, heads, power_of_two(heads.group)
        self._most_spans = max(min(_MOST_SPANS, _MERGED_VALUES // (self.group * heads.padded)), 1)
        self.programs = 2 * heads.frame.target.processors  # Keys are split only until there are so many.
        self._mixed = heads.frame.reserve("partials", (self.programs * self.group, heads.padded))
        self._weights = heads.frame.reserve("weights", (self.programs * self.group, 2))  # Each one's peak and total.

    def spans(self, pairs: int) -> int:
        """For so many pairs of a token and a key head."""
        return min(max(self.programs // pairs, 1), self._most_spans)

    @staticmethod
    def share(keys: Value, spans: Value, step: int) -> Value:
        """The steps in a span."""
        steps: Value = ceil_div(tl.maximum(ceil_div(keys, spans), _SHORTEST_SPAN), step)
        return steps

    def members(self, least: int = 1) -> Rows:
        return Rows.span(0, max(self.group, least), self._heads.group)

    def leave(self, program: Value, members: Rows, softmax: Softmax) -> None:
        frame, places, lanes = self._frame, program * self.group + members.indices, tl.arange(0, self._heads.padded)
        tl.store(frame.row(self._mixed, places) + lanes[None, :], softmax.mixed.value, mask=members.live)
        for index, each in enumerate((softmax.peak, softmax.total)):
            tl.store(frame.row(self._weights, places) + index, each.value[:, None], mask=members.live)

    def merge(self, first: Value, count: Value, members: Rows) -> tuple[Value, Value]:
        """What `count` programs left: the result, and its log sums in powers of two."""
        frame, heads, spans = self._frame, self._heads, tl.arange(0, self._most_spans)[:, None, None]
        places = (first + spans) * self.group + members.indices[None, :, :]  # [spans, group, 1]
        live = (spans < count) & (members.indices[None, :, :] < heads.group)

        def load(addresses: Value, other: float) -> Value:
            return tl.load(addresses, live, other=other, cache_modifier=".cg")  # Other processors wrote them.

        peaks, totals = load(frame.row(self._weights, places), LOWEST), load(frame.row(self._weights, places) + 1, 0.0)
        mixed = load(frame.row(self._mixed, places) + tl.arange(0, heads.padded)[None, None, :], 0.0)
        fades = tl.exp2(peaks - (peak := tl.max(peaks, 0))[None, :, :])
        total = tl.sum(totals * fades, 0)
        return tl.sum(mixed * fades, 0) / tl.maximum(total, 1e-30), peak + tl.log2(total)
