"""Where the sequences of attention without a cache lie, and how they become tasks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.dropout import Key, callers_key, training_key
from castiron.backends.cpu.llvm import I64, Value, Variable, ceil_div, clamp, minimum, repeat_while, select, when


class Sequence(NamedTuple):
    batch: Value | None
    first_query: Value  # On the token axis.
    queries: Value
    first_key: Value
    keys: Value
    serial: Value  # What its dropout's offset depends on.


Task = tuple[Sequence, Value, Value]  # With a key head, and a number.


class Places(ABC):
    def __init__(self, frame: Frame, names: Mapping[str, str], kv_heads: int) -> None:
        self.frame, self.names, self.kv_heads = frame, names, kv_heads
        self.query_tokens, self.key_tokens = (frame.length(names[each], -2) for each in "qk")

    @abstractmethod
    def blocks(self, size: int) -> Iterator[Task]:
        """A parallel loop over the queries whose positions are multiples of `size`."""

    @abstractmethod
    def shares(self, count: int, size: int) -> Iterator[Task]:
        """A parallel loop over the first `count` spans of `size` keys, by their numbers."""

    def key(self, sequence: Sequence) -> Key:
        return callers_key(self.frame, self.names["seed"], self.names["offset"], later=sequence.serial)


class _Samples(Places):
    def _tokens(self) -> Iterator[Task]:
        """Each token, by its position. Most have nothing to do."""
        for task in self.frame.tasks(self.kv_heads * self.query_tokens):
            kv_head, token = task // self.query_tokens, task % self.query_tokens
            position, length = (self.frame[self.names[each]][token].to(I64) for each in ("positions", "lengths"))
            yield Sequence(None, token - position, length, token - position, length, token), kv_head, position

    def blocks(self, size: int) -> Iterator[Task]:
        for sequence, kv_head, position in self._tokens():
            with when((position % size).eq(0)):
                yield sequence, kv_head, position

    def shares(self, count: int, size: int) -> Iterator[Task]:
        for sequence, kv_head, position in self.blocks(size):
            with when(position < count * size):
                yield sequence, kv_head, position // size

    def key(self, sequence: Sequence) -> Key:
        return training_key(self.frame, self.frame[self.names["samples"]][sequence.serial], self.names["key"])


class _Batch(Places):
    @property
    def _count(self) -> Value:
        return self.frame.length(self.names["q"])

    def _sequence(self, index: Value) -> Sequence:
        return Sequence(index, I64(0), self.query_tokens, I64(0), self.key_tokens, I64(0))

    def _each(self, count: Value | int) -> Iterator[Task]:
        for task in self.frame.tasks(self._count * self.kv_heads * count):
            yield self._sequence(task // count // self.kv_heads), task // count % self.kv_heads, task % count

    def blocks(self, size: int) -> Iterator[Task]:
        for sequence, kv_head, block in self._each(ceil_div(self.query_tokens, size)):
            yield sequence, kv_head, block * size

    def shares(self, count: int, size: int) -> Iterator[Task]:
        for sequence, kv_head, share in self._each(count):
            with when(share * size < sequence.keys):
                yield sequence, kv_head, share


class _Packed(_Batch):
    """Starts are the caller's, so they are forced into range."""

    @property
    def _count(self) -> Value:
        return self.frame.length(self.names["query_starts"])

    def _span(self, starts: str, tokens: Value, index: Value) -> tuple[Value, Value]:
        given = (self.frame[self.names[starts]][each].to(I64) for each in (index, minimum(index + 1, self._count - 1)))
        start = clamp(next(given), 0, tokens)
        return start, select(index + 1 < self._count, clamp(next(given), start, tokens), tokens) - start

    def _sequence(self, index: Value) -> Sequence:
        queries, keys = (
            self._span("query_starts", self.query_tokens, index),
            self._span("key_starts", self.key_tokens, index),
        )
        return Sequence(I64(0), *queries, *keys, index)

    def blocks(self, size: int) -> Iterator[Task]:
        """Sequence s numbers its blocks from its first query // size + s."""
        count = self.query_tokens // size + self._count
        for task in self.frame.tasks(self.kv_heads * count):
            low, high, block = Variable(0), Variable(self._count), task % count
            with repeat_while(lambda: low.value + 1 < high.value):  # noqa: B023
                middle = (low.value + high.value) // 2
                begun = self._sequence(middle).first_query // size + middle <= block
                low.value, high.value = select(begun, middle, low.value), select(begun, high.value, middle)
            sequence = self._sequence(low.value)
            position = (block - sequence.first_query // size - low.value) * size
            with when((position >= 0) & (position < sequence.queries)):
                yield sequence, task // count, position


def places_of(frame: Frame, names: Mapping[str, str], kv_heads: int) -> Places:
    return (_Samples if "positions" in names else _Packed if "query_starts" in names else _Batch)(
        frame, names, kv_heads
    )
