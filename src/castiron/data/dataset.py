"""Tokenised samples, and their layout in a file.

A file holds every token as 32 bits, with the top bit set on targets, then every sample's length, then a footer.
"""

import hashlib
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import IO, TypedDict

import numpy as np
from numpy.typing import NDArray

_WORD = np.dtype("<u4")
_TARGET = np.uint32(1 << 31)
_FOOTER = struct.Struct("<4Q32s")  # The numbers of samples kept, skipped, cut and empty, and the fingerprint.


class Sample(TypedDict):
    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]  # Whether each token is predicted from those before it.


class Dataset:
    """The samples in what a `DatasetWriter` wrote. Raises ValueError if that is damaged."""

    def __init__(self, stored: NDArray[np.uint8]) -> None:
        if len(stored) < _FOOTER.size:
            raise ValueError("The footer is missing.")
        body, footer = stored[: -_FOOTER.size].view(_WORD), stored[-_FOOTER.size :].tobytes()
        count, skipped, cut, empty, digest = _FOOTER.unpack(footer)
        self._tokens = body[: len(body) - count]
        self.lengths: NDArray[np.int64] = body[len(self._tokens) :].astype(np.int64)
        if hashlib.sha256(body.data).digest() != digest or self.lengths.sum() != len(self._tokens):
            raise ValueError("The samples do not match their fingerprint.")
        self._ends = np.cumsum(self.lengths)
        self.fingerprint: str = digest.hex()
        self.skipped_too_long: int = skipped
        self.cut: int = cut
        self.nothing_to_predict: int = empty

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int | np.integer) -> Sample:
        end = self._ends[index]
        tokens = self._tokens[end - self.lengths[index] : end]
        return {"ids": (tokens & ~_TARGET).astype(np.int32), "loss_mask": tokens >= _TARGET}


class DatasetWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.skipped_too_long = self.cut = self.nothing_to_predict = 0
        self._file = file
        self._lengths = array("I")
        self._digest = hashlib.sha256()

    def __len__(self) -> int:
        return len(self._lengths)

    def add(self, ids: Sequence[int], targets: Iterable[range]) -> None:
        tokens = np.array(ids, _WORD)
        for target in targets:
            tokens[target.start : target.stop] |= _TARGET
        self._write(tokens.tobytes())
        self._lengths.append(len(tokens))

    def finish(self) -> None:
        self._write(np.array(self._lengths, _WORD).tobytes())
        counts = len(self), self.skipped_too_long, self.cut, self.nothing_to_predict
        self._file.write(_FOOTER.pack(*counts, self._digest.digest()))
        self._file.flush()

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._digest.update(data)
