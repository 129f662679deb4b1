"""Where sequences lie, and how their blocks are dealt to programs. The longest work starts first."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from castiron.backends.gpu.frame import Frame, masked_load, number
from castiron.backends.gpu.kernels.dropout import Key, callers_key, training_key
from castiron.backends.gpu.kernels.skeleton import size_of
from castiron.backends.gpu.source import Index, Value, Variable, ceil_div, loop, repeat_while, tl, when
from castiron.backends.gpu.tile import Rows
from castiron.ir.dims import Sizes, concrete

_SEARCH = 128
_CACHED_BYTES = 8 << 20  # Of the heads that programs work on at one time, so that they share them in the cache.


def sequence_of(frame: Frame, starts: str, block: Value, size: int) -> Value:
    """Sequence s numbers its blocks from its start // size + s."""
    begun, count = Variable(0), frame.length(starts)
    for first in loop(0, count, _SEARCH):
        indices = first + tl.arange(0, _SEARCH)
        numbers = masked_load(frame[starts] + indices, indices < count) // size + indices
        begun.value += tl.sum(((numbers <= block) & (indices < count)).to(tl.int32), 0)
    return tl.maximum(begun.value - 1, 0)


def bounds_of(frame: Frame, starts: str, index: Value, tokens: Index) -> tuple[Value, Value]:
    """A sequence's start and end. They may be a caller's, so they are forced into range."""
    start = tl.minimum(tl.maximum(tl.load(frame[starts] + index), 0), tokens)
    end = tl.load(frame[starts] + index + 1, index + 1 < frame.length(starts), other=tokens)
    return start.to(tl.int32), tl.minimum(tl.maximum(end, start), tokens).to(tl.int32)


class Span(NamedTuple):
    """A sequence's queries, or its keys."""

    batch: Value | None
    origin: Index
    length: Index

    def rows(self, position: Value, count: int) -> Rows:
        positions = (position + tl.arange(0, count))[:, None]
        return Rows(self.origin + positions, count, positions < self.length, self.batch)


class Block(NamedTuple):
    """A sequence's queries or keys, from a position that is a multiple of the block's size."""

    queries: Span
    keys: Span
    serial: Index  # What its dropout's offset depends on.
    position: Value

    @property
    def shift(self) -> Index:
        """From a query's position to that of its own key."""
        return 0 if self.keys is self.queries else self.keys.length - self.queries.length


class Deal(NamedTuple):
    """One launch's blocks."""

    of_keys: bool
    size: int
    heads: int


class Places(ABC):
    def __init__(self, frame: Frame, names: Mapping[str, str]) -> None:
        self._frame, self._names = frame, names

    def _held(self, deal: Deal) -> str:
        return self._names["k" if deal.of_keys else "q"]

    @abstractmethod
    def count(self, deal: Deal, sizes: Sizes) -> tuple[int, tuple[int, ...]]:
        """A launch's tasks and numbers."""

    def locate(self, deal: Deal, task: Value) -> tuple[Value, Value]:
        """A task's head, and its window: a number that `blocks` understands."""
        return task % deal.heads, (task if deal.of_keys else tl.num_programs(0) - 1 - task) // deal.heads

    @abstractmethod
    def blocks(self, deal: Deal, window: Value) -> Iterator[Block]: ...

    def key(self, block: Block) -> Key:
        return callers_key(self._frame, self._names["seed"], self._names["offset"], later=block.serial)


class _Samples(Places):
    def count(self, deal: Deal, sizes: Sizes) -> tuple[int, tuple[int, ...]]:
        return ceil_div(size_of(self._frame.forms[self._held(deal)].shape[0], sizes), deal.size) * deal.heads, ()

    def blocks(self, deal: Deal, window: Value) -> Iterator[Block]:
        """Those that start among `size` tokens. A sample's long last block tends to meet the next one's short first."""
        frame, size, token = self._frame, deal.size, Variable(window * deal.size)
        end = tl.minimum(token.value + size, frame.length(self._held(deal)))
        with repeat_while(lambda: token.value < end):
            position, length = (tl.load(frame[self._names[each]] + token.value) for each in ("positions", "lengths"))
            with when((position % size).eq(0)):
                span = Span(None, token.value - position, length)
                yield Block(span, span, span.origin, position // size * size)
            token.value += tl.minimum(size - position % size, length - position)

    def key(self, block: Block) -> Key:
        return training_key(
            self._frame, tl.load(self._frame[self._names["samples"]] + block.serial), self._names["key"]
        )


class _Batch(Places):
    """Programs take `number(0)` heads at a time, counted across the batch."""

    def count(self, deal: Deal, sizes: Sizes) -> tuple[int, tuple[int, ...]]:
        (batch, _, tokens, _), keys = concrete(self._frame.forms[self._held(deal)].shape, sizes), self._names["k"]
        _, _, streamed, width = concrete(self._frame.forms[self._names["q"] if deal.of_keys else keys].shape, sizes)
        together = max(_CACHED_BYTES // max(2 * self._frame.forms[keys].dtype.nbytes(streamed * width), 1), 1)
        return batch * deal.heads * ceil_div(tokens, deal.size), (min(together, batch * deal.heads),)

    def _windows(self, deal: Deal) -> Value:
        return tl.cast(ceil_div(self._frame.length(self._held(deal), 2), deal.size), tl.int32)

    def locate(self, deal: Deal, task: Value) -> tuple[Value, Value]:
        windows, heads = self._windows(deal), self._frame.length(self._held(deal)) * deal.heads
        first, within = task // (number(0) * windows) * number(0), task % (number(0) * windows)
        together = tl.minimum(heads - first, number(0))
        head, window = first + within % together, within // together
        return head % deal.heads, head // deal.heads * windows + (window if deal.of_keys else windows - 1 - window)

    def blocks(self, deal: Deal, window: Value) -> Iterator[Block]:
        windows = self._windows(deal)
        queries, keys = (Span(window // windows, 0, self._frame.length(self._names[each], 2)) for each in "qk")
        yield Block(queries, keys, 0, window % windows * deal.size)


class _Packed(Places):
    def count(self, deal: Deal, sizes: Sizes) -> tuple[int, tuple[int, ...]]:
        shapes = (
            concrete(self._frame.forms[name].shape, sizes) for name in (self._held(deal), self._names["key_starts"])
        )
        (_, _, tokens, _), (sequences,) = shapes
        return (tokens // deal.size + sequences) * deal.heads, ()

    def blocks(self, deal: Deal, window: Value) -> Iterator[Block]:
        frame, starts = self._frame, [self._names[each] for each in ("query_starts", "key_starts")]
        index, spans = sequence_of(frame, starts[deal.of_keys], window, deal.size), []
        for name, operand in zip(starts, "qk", strict=True):
            start, end = bounds_of(frame, name, index, frame.length(self._names[operand], 2))
            spans.append(Span(index * 0, start, end - start))
        position = (window - spans[deal.of_keys].origin // deal.size - index) * deal.size
        with when((position >= 0) & (position < spans[deal.of_keys].length)):
            yield Block(spans[0], spans[1], index, position)


def places_of(frame: Frame, names: Mapping[str, str]) -> Places:
    return (_Samples if "positions" in names else _Packed if "query_starts" in names else _Batch)(frame, names)
