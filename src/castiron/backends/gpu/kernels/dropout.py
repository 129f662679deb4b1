"""Dropout masks. Each thread draws a whole word, so one pass of Philox serves 32 values."""

from collections.abc import Iterator

from castiron.backends.gpu.frame import SITE, Frame, Launch, Tasks, masked_load
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.maths import as_word, evaluate
from castiron.backends.gpu.source import Value, argument, both, ceil_div, tl
from castiron.backends.gpu.tile import Tile
from castiron.ir.dims import Sizes, fixed
from castiron.primitives import Draw, DropoutMask
from castiron.primitives.dropout import SAMPLE_BITS

_TOKENS = 128


def draw_words(frame: Frame, draw: Draw, word: Value, rows: Value, samples: Value, key: str) -> Value:
    """The keep bits of one word of each row."""
    seed_low, seed_high, step = (tl.load(frame[key] + index) for index in range(3))
    counter_and_key = word + 0 * rows, rows, samples | argument(SITE) << SAMPLE_BITS, step, seed_low, seed_high
    return evaluate(draw.formula, *map(as_word, counter_and_key))[0].to(tl.int32, bitcast=True)


def unpack(words: Value, axis: int, shape: list[int]) -> Value:
    """The bits of a matrix of words, which along `axis` are a 32nd as many as in `shape`."""
    bits = 1 << tl.arange(0, 32)
    spread = words[:, :, None] & bits[None, None, :] if axis else words[:, None, :] & bits[None, :, None]
    return tl.reshape(spread.ne(0), shape)


def kept_in_tile(frame: Frame, mask: str, tile: Tile) -> Value:
    (rows, columns), count = tile, fixed(frame.forms[mask].shape[0])
    whole_words = columns.first is not None and columns.size >= 32
    if columns.first is not None and whole_words:
        words = (columns.first // 32 + tl.arange(0, columns.size // 32))[None, :]
    else:
        words = columns.indices // 32
    found = masked_load(frame.row(mask, words) + rows.indices, both(rows.live, words < count))
    return unpack(found, 1, tile.shape) if whole_words else (found >> columns.indices % 32 & 1).ne(0)


class MaskKernel(Skeleton):
    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        blocks = ceil_div(self.rows(self.node.inputs[0], sizes), _TOKENS)
        yield Launch.of(self._draw, tasks=blocks * self.rows(self.node.outputs[0], sizes))

    def _draw(self, tasks: Tasks) -> None:
        frame, (positions, samples, key), (mask,) = self.frame, self.node.inputs, self.node.outputs
        assert isinstance(self.node.op, DropoutMask)
        for task in tasks():
            word, tokens = task % frame.length(mask), task // frame.length(mask) * _TOKENS
            tokens += tl.arange(0, _TOKENS)
            live = tokens < frame.length(positions)
            rows, indices = (masked_load(frame[name] + tokens, live) for name in (positions, samples))
            tl.store(
                frame.row(mask, word) + tokens, draw_words(frame, self.node.op.draw, word, rows, indices, key), live
            )
