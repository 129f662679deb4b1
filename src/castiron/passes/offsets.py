"""Packs blocks of known lifetimes into as few bytes as it can."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CLOSE_ENOUGH = 1.02  # Of the largest live set, below which no packing can go.
_ATTEMPTS = 64


class Block(NamedTuple):
    size: int
    first: int
    last: int  # Inclusive.


def largest_live_set(blocks: Sequence[Block]) -> int:
    changes = np.zeros(max((block.last for block in blocks), default=0) + 2, np.int64)
    for size, first, last in blocks:
        changes[first] += size
        changes[last + 1] -= size
    return int(changes.cumsum().max())


def pack(blocks: Sequence[Block]) -> list[int]:
    """An offset for each block, such that two that are alive together never overlap.

    Each block takes the lowest gap that fits, largest first. While the result is well above the bound, the blocks
    that stick out go to the front of the queue for another attempt.
    """
    bound = largest_live_set(blocks)
    order = sorted(range(len(blocks)), key=lambda i: (-blocks[i].size, blocks[i].first))
    attempts: list[tuple[int, list[int]]] = []
    while len(attempts) < _ATTEMPTS:
        offsets = _lowest_gaps(blocks, order)
        ends = [offset + block.size for offset, block in zip(offsets, blocks, strict=True)]
        attempts.append((max(ends, default=0), offsets))
        if attempts[-1][0] <= bound * _CLOSE_ENOUGH:
            break
        order.sort(key=lambda i: ends[i] <= bound * _CLOSE_ENOUGH)
    return min(attempts)[1]


def _lowest_gaps(blocks: Sequence[Block], order: Sequence[int]) -> list[int]:
    offsets = [0] * len(blocks)
    taken: dict[int, list[tuple[int, int]]] = {}  # The spans in use at each time.
    for index in order:
        size, first, last = blocks[index]
        times = [taken.setdefault(time, []) for time in range(first, last + 1)]
        offset = 0
        for start, end in sorted(set().union(*times)):
            if start - offset >= size:
                break
            offset = max(offset, end)
        offsets[index] = offset
        for spans in times:
            spans.append((offset, offset + size))
    return offsets
