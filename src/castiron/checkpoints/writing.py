"""Writes files so that a kill or a full disk leaves the old ones whole."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from castiron.errors import CastironError

DRAFT_SUFFIX = ".castiron-draft"

Content = Iterable[bytes | memoryview]


class PendingTensor(NamedTuple):
    shape: tuple[int, ...]
    values: Callable[[], np.ndarray]  # f32. Called when its turn comes, so that one at most is copied at a time.


def safetensors_content(
    tensors: Mapping[str, PendingTensor], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """The library's own writer wants every tensor in memory at once."""
    ends = list(accumulate(4 * math.prod(tensor.shape) for tensor in tensors.values()))
    entries = {
        name: {"dtype": "F32", "shape": tensor.shape, "data_offsets": span}
        for (name, tensor), span in zip(tensors.items(), zip([0, *ends], ends, strict=False), strict=True)
    }
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    header += b" " * (-(8 + len(header)) % 64)
    yield len(header).to_bytes(8, "little") + header
    yield from (np.ascontiguousarray(tensor.values(), "<f4").data for tensor in tensors.values())


def replace_files(files: Mapping[Path, Content]) -> None:
    """Once all are safely on the disk as drafts, they take their places, in order."""
    drafts = {path: path.with_name(path.name + DRAFT_SUFFIX) for path in files}
    try:
        for path, content in files.items():
            with drafts[path].open("wb") as file:
                file.writelines(content)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        raise CastironError(f"Cannot write {path}: {error.strerror}. Any earlier save there is intact.") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def add_gguf_key(writer: Any, key: str, value: Any) -> None:
    from gguf import GGUFValueType

    if isinstance(value, np.ndarray):
        if value.size:  # The library cannot write an empty array.
            kind = GGUFValueType[value.dtype.name.upper()]
            writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, sub_type=kind)
    elif isinstance(value, list):
        writer.add_array(key, value)
    elif type(value) is int and 0 <= value < 1 << 32:
        writer.add_uint32(key, value)
    else:
        writer.add_key_value(key, value, GGUFValueType.INT64 if type(value) is int else GGUFValueType.get_type(value))
