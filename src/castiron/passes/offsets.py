"""Packs blocks of known lifetimes into as few bytes as it can."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CLOSE_ENOUGH = 1.02  # Of the largest live set, below which no packing can go.
_PLACEMENTS = 10_000  # Further attempts stop once this many blocks have been placed.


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
    while len(attempts) * len(blocks) < _PLACEMENTS:
        offsets = _lowest_gaps(blocks, order)
        ends = [offset + block.size for offset, block in zip(offsets, blocks, strict=True)]
        attempts.append((max(ends, default=0), offsets))
        if attempts[-1][0] <= bound * _CLOSE_ENOUGH:
            break
        order.sort(key=lambda i: ends[i] <= bound * _CLOSE_ENOUGH)
    return min(attempts)[1]


def _lowest_gaps(blocks: Sequence[Block], order: Sequence[int]) -> list[int]:
    offsets = [0] * len(blocks)
    firsts, lasts, starts, ends = placed = np.zeros((4, len(blocks)), np.int64)  # Kept in order of start.
    for count, index in enumerate(order):
        size, first, last = blocks[index]
        rivals = np.flatnonzero((firsts[:count] <= last) & (lasts[:count] >= first))
        floors = np.maximum.accumulate(np.append(0, ends[rivals]))
        fits = np.append(starts[rivals] - floors[:-1] >= size, True)
        offsets[index] = offset = int(floors[fits.argmax()])
        at = starts[:count].searchsorted(offset)
        placed[:, at + 1 : count + 1] = placed[:, at:count]
        placed[:, at] = first, last, offset, offset + size
    return offsets
