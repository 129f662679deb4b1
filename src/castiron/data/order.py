"""Which samples train, and in which steps. A resumed run relies on every release giving the same answers."""

from bisect import bisect_left, insort
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from castiron.errors import CastironError, require_integer, require_number

Indices = NDArray[np.intp]

_SPLIT, _EPOCH = 0, 1  # Separate random streams.
_OPEN_STEPS = 64


def split(count: int, share: float, seed: int) -> tuple[Indices, Indices]:
    """The samples to train on and the `share` that is held out, each in the file's order."""
    share = require_number("The held-out share", share, 0, 1)
    if share == 1:
        raise CastironError("A held-out share of 1 leaves nothing to train on. Give a smaller one, such as 0.1.")
    if share and count < 2:
        raise CastironError(f"Holding out needs 2 samples, and the data has {count}. Add more, or use --held-out 0.")
    held_out = min(max(round(count * share), 1), count - 1) if share else 0
    order = _permutation(count, seed, _SPLIT)
    return np.sort(order[held_out:]), np.sort(order[:held_out])


def epoch_batches(
    lengths: ArrayLike, indices: ArrayLike, batch_tokens: int, seed: int, epoch: int, shuffle: bool = True
) -> list[Indices]:
    """One epoch's steps: whole samples that add up to at most `batch_tokens`, or one sample that is longer."""
    batch_tokens = require_integer("batch_tokens", batch_tokens, 1)
    order = np.asarray(indices, np.intp)
    if shuffle:
        order = order[_permutation(len(order), seed, _EPOCH, epoch)]
    # With one step open, no sample can overtake another.
    steps = _best_fit(np.asarray(lengths)[order].tolist(), batch_tokens, _OPEN_STEPS if shuffle else 1)
    by_step = order[np.argsort(steps, kind="stable")]
    return [by_step[start:end] for start, end in pairwise([0, *np.bincount(steps).cumsum().tolist()])]


def _best_fit(lengths: list[int], capacity: int, most_open: int) -> Indices:
    """Each sample's step: the fullest open one that has room, or else a new one."""
    open_steps: list[tuple[int, int]] = []  # The room left and the step, fullest first.
    steps, opened = [], 0
    for length in lengths:
        fit = bisect_left(open_steps, (length, 0))
        if fit < len(open_steps):
            room, step = open_steps.pop(fit)
        else:
            if len(open_steps) == most_open:
                del open_steps[0]
            room, step, opened = capacity, opened, opened + 1
        insort(open_steps, (room - length, step))
        steps.append(step)
    return np.array(steps, np.intp)


def _permutation(count: int, seed: int, *stream: int) -> Indices:
    """NumPy promises that a bit generator's raw output never changes, and makes no such promise for its shuffles."""
    bits = np.random.PCG64(np.random.SeedSequence(require_integer("seed", seed, 0), spawn_key=stream))
    return np.argsort(bits.random_raw(count), kind="stable")
