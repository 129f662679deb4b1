"""Writes files so that a kill or a full disk leaves the old one whole."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from castiron.errors import CastironError

DRAFT_SUFFIX = ".castiron-draft"


class PendingTensor(NamedTuple):
    shape: tuple[int, ...]
    values: Callable[[], np.ndarray]  # f32. Called when its turn comes, so that one at most is copied at a time.


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is safely on the disk."""
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise CastironError(f"Cannot write {path}: {error.strerror}. What was saved there before is intact.") from error


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, content: object) -> None:
    write_bytes(path, json.dumps(content, indent=2).encode() + b"\n")


def write_tensors(path: Path, tensors: Mapping[str, PendingTensor], metadata: Mapping[str, str]) -> None:
    """A safetensors file. The library's own writer wants every tensor in memory at once."""
    ends = list(accumulate(4 * math.prod(tensor.shape) for tensor in tensors.values()))
    entries = {
        name: {"dtype": "F32", "shape": tensor.shape, "data_offsets": span}
        for (name, tensor), span in zip(tensors.items(), zip([0, *ends], ends, strict=False), strict=True)
    }
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    header += b" " * (-(8 + len(header)) % 64)
    with replacing(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            file.write(np.ascontiguousarray(tensor.values(), "<f4").data)
