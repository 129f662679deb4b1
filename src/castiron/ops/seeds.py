"""Where a call's seed and offset come from."""

import threading
from typing import Any

import numpy as np

from castiron.errors import require_integer, require_number
from castiron.ir.philox import KEEP_ALL, keep_threshold
from castiron.ops.library import Key, Library


class _Generator:
    """For NumPy's arrays. It hands out offsets under one seed."""

    def __init__(self) -> None:
        self.seed, self.offset, self.lock = 67280421310721, 0, threading.Lock()

    def take(self, count: int) -> tuple[int, int]:
        with self.lock:
            self.offset += count
            return self.seed, self.offset - count


GENERATOR = _Generator()


def manual_seed(seed: int) -> None:
    """Start again the masks that operations on NumPy's arrays draw when they are given no seed."""
    with GENERATOR.lock:
        GENERATOR.seed, GENERATOR.offset = _signed("seed", seed), 0


def _signed(name: str, number: Any) -> int:
    whole = require_integer(
        name, number.item() if isinstance(number, np.ndarray) and number.size == 1 else number, -(2**63), 2**64 - 1
    )
    return whole - 2**64 if whole >= 2**63 else whole


def threshold_of(name: str, rate: Any) -> int:
    return KEEP_ALL if type(rate) is float and rate == 0 else keep_threshold(require_number(name, rate, 0, 1))


def resolve_key(library: Library, device: Any, seed: Any, offset: Any, draws: int = 1) -> Key:
    if seed is None and offset is None:
        return library.fresh_key(device, draws)
    tensors, numbers = {}, [0, 0]
    for index, (name, given) in enumerate((("seed", library.own_seed() if seed is None else seed), ("offset", offset))):
        if library.kind is not np.ndarray and isinstance(given, library.kind):
            tensors[name] = given
        elif given is not None:
            numbers[index] = _signed(name, given)
    return tensors, numbers
