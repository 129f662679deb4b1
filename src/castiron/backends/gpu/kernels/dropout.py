"""Dropout masks. Each thread draws a whole word, so one pass of Philox serves 32 values."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from castiron.backends.gpu.frame import SITE, Frame, Launch, Tasks, masked_load, number
from castiron.backends.gpu.kernels.skeleton import Skeleton, size_of
from castiron.backends.gpu.maths import as_word, evaluate, narrow, widen
from castiron.backends.gpu.source import Index, Value, argument, both, ceil_div, tl
from castiron.backends.gpu.tile import Tile
from castiron.ir.dims import Sizes, fixed, round_up
from castiron.ir.formula import Formula, trace
from castiron.ir.philox import random_value
from castiron.primitives import DropAlone, DropoutMask, MaskForm, ShowMask
from castiron.primitives.dropout import SAMPLE_BITS

_TOKENS, _ALIGNED_WORDS, _RAGGED_WORDS = 128, 256, 128  # Of a program.

Key = list[Value]  # The offset's low and high words, then the seed's.


def training_key(frame: Frame, samples: Value, key: str) -> Key:
    return [samples | argument(SITE) << SAMPLE_BITS, *(tl.load(frame[key] + index) for index in (2, 0, 1))]


def callers_key(frame: Frame, seed: str, offset: str, *, later: Index = 0) -> Key:
    numbers = frame.number(offset) + argument(SITE) + later, frame.number(seed)
    return [(each >> shift).to(tl.int32) for each in numbers for shift in (0, 32)]


def draw_words(formula: Formula, word: Value, rows: Value, key: Key) -> list[Value]:
    """For a word of each row."""
    counter_and_key = map(as_word, (word + 0 * rows, rows, *key))
    return [each.to(tl.int32, bitcast=True) for each in evaluate(formula, *counter_and_key)]


def settle(words: Value, count: int) -> Value:
    """The same vector. Without this, every thread that needs a bit of a word would draw that word again."""
    return tl.gather(words, tl.arange(0, count), 0)


def unpack(words: Value, axis: int, shape: list[int]) -> Value:
    """The bits of a matrix of words, which along `axis` are a 32nd as many as in `shape`."""
    bits = 1 << tl.arange(0, 32)
    spread = words[:, :, None] & bits[None, None, :] if axis else words[:, None, :] & bits[None, :, None]
    return tl.reshape(spread.ne(0), shape)


def kept_in_tile(frame: Frame, mask: str, tile: Tile) -> Value:
    (rows, columns), count = tile[:2], fixed(frame.forms[mask].shape[0])
    whole_words = columns.first is not None and columns.size >= 32
    if columns.first is not None and whole_words:
        words = (columns.first // 32 + tl.arange(0, columns.size // 32))[None, :]
    else:
        words = columns.indices // 32
    found = masked_load(frame.row(mask, words) + rows.indices, both(rows.live, words < count))
    return unpack(found, 1, tile.shape) if whole_words else (found >> columns.indices % 32 & 1).ne(0)


class MaskKernel(Skeleton):
    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        words, rows = (size_of(each, sizes) for each in self.frame.forms[self.node.outputs[0]].shape)
        yield Launch.of(self._draw, tasks=ceil_div(rows, _TOKENS) * words)

    def _draw(self, tasks: Tasks) -> None:
        frame, op, inputs, (mask,) = self.frame, self.node.op, self.node.inputs, self.node.outputs
        assert isinstance(op, DropoutMask)
        for task in tasks():
            word, tokens = task % frame.length(mask), task // frame.length(mask) * _TOKENS
            tokens += tl.arange(0, _TOKENS)
            live = tokens < frame.length(mask, 1)
            if op.rows is None:
                rows, samples = (masked_load(frame[name] + tokens, live) for name in inputs[:2])
                key = training_key(frame, samples, inputs[2])
            else:
                rows, key = tokens, callers_key(frame, *inputs)
            tl.store(frame.row(mask, word) + tokens, *draw_words(op.draw.formula, word, rows, key), live)


class _Words(NamedTuple):
    """A program's, with the items of a matrix that each one decides. Items move in aligned runs of `unit`."""

    frame: Frame
    size: int
    unit: int
    rows: Value
    first: Value
    left: Value  # How many of its items exist.
    drawn: list[Value]

    def beside(self, values: Value, ragged_only: bool = False) -> Value:
        """As a column. Ragged items are spread over so many threads that even their addresses are worth passing."""
        return (values if ragged_only and self.unit > 1 else settle(values, self.size))[:, None]

    def starts(self, name: str) -> Value:
        return self.frame[name] + self.beside(self.frame.offset(name, (self.rows, self.first), self.unit), True)

    def exist(self, lanes: Value, group: int = 1) -> Value:
        """A lane stands for `group` items."""
        return lanes < self.beside(self.left, True) // self.unit * (self.unit // group)


class _Streaming(Skeleton):
    """For any sizes. A program takes 2^`number(0)` words from each of as many rows as fill it."""

    _items = 32  # In a word.

    @property
    @abstractmethod
    def _unit(self) -> int:
        """The items that a thread moves at once, where they are aligned."""

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        rows, items = (size_of(each, sizes) for each in self.frame.forms[self.node.outputs[0]].shape)
        matrices = [name for name in self.frame.kernel.operands if len(self.frame.forms[name].shape) == 2]
        unit = self._unit if all(self.is_aligned(name, sizes, self._unit) for name in matrices) else 1
        words, size = ceil_div(items, self._items), _ALIGNED_WORDS if unit > 1 else _RAGGED_WORDS
        shift = max(each for each in range(size.bit_length()) if round_up(words, 1 << each) * 16 <= words * 17)
        across = ceil_div(words, 1 << shift)
        yield Launch.of(self._trace, size, unit, tasks=across * ceil_div(rows, size >> shift), numbers=(shift, across))

    def _trace(self, tasks: Tasks, size: int, unit: int) -> None:
        frame, op, shift, across = self.frame, self.node.op, number(0), number(1)
        assert isinstance(op, DropAlone | ShowMask)
        count, items = (frame.size(each, wide=True) for each in frame.forms[self.node.outputs[0]].shape)
        for task in tasks():
            lanes = tl.arange(0, size)
            words = (task % across << shift) + (lanes & (1 << shift) - 1)
            rows = (task // across).to(tl.int64) * (size >> shift) + (lanes >> shift)
            drawn = draw_words(op.formula, words, rows.to(tl.int32), callers_key(frame, *self.node.inputs[1:]))
            first = words.to(tl.int64) * self._items
            left = tl.minimum(tl.maximum(tl.where(rows < count, items - first, 0), 0), self._items).to(tl.int32)
            self._use(_Words(self.frame, size, unit, rows, first, left, drawn))

    @abstractmethod
    def _use(self, words: _Words) -> None: ...


class AloneKernel(_Streaming):
    @property
    def _unit(self) -> int:
        return 16 // self.frame.forms[self.node.inputs[0]].dtype.nbytes(1)

    def _use(self, words: _Words) -> None:
        target, op, x, lanes = self.frame.target, self.node.op, self.node.inputs[0], tl.arange(0, 32)[None, :]
        assert isinstance(op, DropAlone)
        dtype, live = self.frame.forms[x].dtype, words.exist(lanes)
        scaled = widen(target, masked_load(words.starts(x) + lanes, live), dtype) * op.draw.scale
        kept = tl.where((words.beside(words.drawn[0]) & 1 << lanes).ne(0), scaled, 0.0)
        tl.store(words.starts(self.node.outputs[0]) + lanes, narrow(target, kept, dtype), live)


class ShowKernel(_Streaming):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        assert isinstance(self.node.op, ShowMask)
        self._form = self.node.op.form
        self._items = 4 if self._form is MaskForm.BITS else 32

    @property
    def _unit(self) -> int:
        return {MaskForm.BITS: 4, MaskForm.BYTES: 16, MaskForm.VALUES: 1}[self._form]

    def _use(self, words: _Words) -> None:
        group = min(words.unit, 4)  # Aligned bytes go out four at a time.
        lanes, bits = tl.arange(0, self._items // group)[None, :], words.drawn[0]
        if self._form is MaskForm.VALUES:
            (stored,) = evaluate(trace(random_value, 17), lanes, *map(words.beside, words.drawn))
        elif self._form is MaskForm.BITS:
            columns = tl.minimum(self.frame.number(self.node.inputs[0]) - words.first * 8, 32).to(tl.int32)
            stored = words.beside(tl.where(columns < 32, bits & (1 << (columns & 31)) - 1, bits), True) >> lanes * 8
        else:  # The product spreads four bits over four bytes.
            stored = (words.beside(bits) >> lanes * group & 2**group - 1) * 0x00204081 & 0x01010101
        starts = words.starts(self.node.outputs[0])
        tl.store(
            (starts.to(tl.pointer_type(tl.int32)) if group > 1 else starts) + lanes, stored, words.exist(lanes, group)
        )
