"""The weights file: a header of i64 words, then spans of the arena as they lie in memory."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from castiron.backends.cpu.llvm import I64, Pointer, Value, Variable, loop
from castiron.ir.dtypes import Array

MAGIC = int.from_bytes(b"castiron", "little")
_WORDS_AT_A_TIME = 1 << 20


class Header(IntEnum):
    MAGIC = 0
    EXPORT = 1  # A digest of the export that the file belongs to.
    CHECKSUM = 2  # Word i of each span counts 2i + 1 times, modulo 2^64.
    END = 8


def checksum(spans: Sequence[Array]) -> int:
    total = 0
    for words in (span.view(np.uint64) for span in spans):
        for first in range(0, len(words), _WORDS_AT_A_TIME):
            part = words[first : first + _WORDS_AT_A_TIME]
            total += int(part @ (2 * np.arange(first, first + len(part), dtype=np.uint64) + 1))
    return total % 2**64


def trace_checksum(arena: Pointer, spans: Sequence[range]) -> Value:
    total = Variable(0)
    for span in spans:
        for index in loop(len(span) // 8):
            total.value += (arena + span.start).cast(I64)[index] * (2 * index + 1)
    return total.value


def content(export: int, total: int, spans: Sequence[Array]) -> Iterator[memoryview]:
    header = np.zeros(Header.END, np.uint64)
    header[: Header.CHECKSUM + 1] = MAGIC, export, total
    return (each.data for each in (header, *spans))
