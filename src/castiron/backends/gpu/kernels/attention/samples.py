"""What both directions of attention within packed samples share: finding tiles, and the dropout mask."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from castiron.backends.gpu.frame import Frame, Launch, Tasks, masked_load, number
from castiron.backends.gpu.kernels.attention.heads import Blocking, Causal, Heads
from castiron.backends.gpu.kernels.dropout import draw_words, unpack
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.source import Value, Variable, ceil_div, loop, repeat_while, tl, when
from castiron.backends.gpu.tile import Rows
from castiron.ir.dims import Sizes, round_up
from castiron.ir.dtypes import I32
from castiron.primitives import SelfAttention

_DRAWN = 32  # Tokens to a program: so few that little is drawn beyond the diagonal.
MASK_BYTES = 64 << 20  # Heads take turns at a larger mask, down to the query heads of one key head.


class Block(NamedTuple):
    """Tokens of one sample, from a position that is a multiple of the block's size."""

    origin: Value  # The sample's first token.
    position: Value
    length: Value  # Of the sample.

    def rows(self, position: Value, count: int) -> Rows:
        positions = (position + tl.arange(0, count))[:, None]
        return Rows(self.origin + positions, count, positions < self.length)


class WithinSamples(Skeleton):
    """A launch takes `number(1)` query heads from `number(0)` on."""

    def __init__(self, frame: Frame, op: SelfAttention, inputs: Sequence[str], log_sums: str) -> None:
        super().__init__(frame)
        self.q, self.k, self.v, self._positions, self._lengths, self._samples, self._key = inputs
        width, kv_width = frame.forms[self.q].width, frame.forms[self.k].width
        self.heads = Heads(frame, op.head_dim, width // op.head_dim, width // kv_width, op.dtype, op.scale)
        self._draw, self.keep_scale = op.draw, op.draw.scale if op.draw else 1.0
        self._at_once, self._draws = self.heads.count, False
        if op.draw:
            tokens = frame.bound(frame.forms[self.q].shape[0])
            self._words, self._pitch = round_up(frame.bound(op.keys), 128) // 32, round_up(tokens, 32)
            groups = max(MASK_BYTES // (4 * self._words * self._pitch * self.heads.group), 1)
            self._at_once = min(groups * self.heads.group, self.heads.count)
            self._mask = frame.reserve("mask", (self._at_once * self._words, self._pitch), I32)
            # A mask that is whole is kept for the gradient, along with the log sums.
            keeps = self._at_once == self.heads.count and log_sums in frame.kernel.operands
            self._draws = not keeps or log_sums in frame.kernel.writes
            if keeps:
                frame.companions[self._mask] = log_sums

    def turns(self, sizes: Sizes, *kinds: tuple[Callable[[Tasks, Blocking], None], Blocking, int]) -> Iterator[Launch]:
        """Each kind is a phase, its blocking, and how many query heads one of its programs takes."""
        tokens = self.rows(self.q, sizes)
        for first in range(0, self.heads.count, self._at_once):
            count = min(self._at_once, self.heads.count - first)
            if self._draws:
                yield Launch.of(self._fill, tasks=ceil_div(tokens, _DRAWN) * count, numbers=(first, count), warps=1)
            for phase, blocking, heads in kinds:
                tasks = ceil_div(tokens, blocking.held) * (count // heads)
                yield Launch(blocking.code(phase), (tasks,), (first, count))

    def blocks(self, window: Value, size: int) -> Iterator[Block]:
        """Those that start among `size` tokens. A sample's long last block tends to meet the next one's short first."""
        frame, token = self.frame, Variable(window * size)
        end = tl.minimum(token.value + size, frame.length(self.q))
        with repeat_while(lambda: token.value < end):
            position, length = (tl.load(frame[name] + token.value) for name in (self._positions, self._lengths))
            with when((position % size).eq(0)):
                yield Block(token.value - position, position // size * size, length)
            token.value += tl.minimum(size - position % size, length - position)

    def _mask_rows(self, head: Value, words: Value) -> Value:
        return self.frame.row(self._mask, (head - number(0)) * self._words + words)

    def _fill(self, tasks: Tasks) -> None:
        """Words that lie wholly beyond every token's own position are left undrawn."""
        frame = self.frame
        assert self._draw
        for task in tasks():
            head, block = number(0) + task % number(1), (tl.num_programs(0) - 1 - task) // number(1)
            tokens = block * _DRAWN + tl.arange(0, _DRAWN)
            live, places = tokens < frame.length(self.q), (self._positions, self._lengths, self._samples)
            positions, lengths, samples = (masked_load(frame[name] + tokens, live) for name in places)
            for word in loop(0, tl.max(positions, 0) // 32 + 1):
                bits = draw_words(frame, self._draw, word, head * lengths + positions, samples, self._key)
                tl.store(self._mask_rows(head, word) + tokens, bits, live)

    def kept(self, head: Value, queries: Rows, first_key: Value, keys: int, transposed: bool = False) -> Value | None:
        """[queries, keys], or its transpose."""
        if not self._draw:
            return None
        words = (first_key // 32 + tl.arange(0, keys // 32))[None, :]
        tokens, live = queries.indices, queries.live
        if transposed:
            words, tokens, live = tl.trans(words), tl.trans(tokens), None if live is None else tl.trans(live)
        found = masked_load(self._mask_rows(head, words) + tokens, live)
        return unpack(found, int(not transposed), [keys, queries.size] if transposed else [queries.size, keys])

    def earlier_keys(self, block: Block, size: int, step: int) -> Iterator[tuple[Value, Rows, Causal]]:
        """For a block of queries, a loop over its keys: their first position and their rows."""
        for index in loop(0, ceil_div(tl.minimum(block.position + size, block.length), step)):
            yield index * step, block.rows(index * step, step), Causal.of(block.position, size, index * step, step)
