"""Tensors in safetensors files: listed from the headers."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from castiron.checkpoints.layout import INDEX_FILE, SINGLE_FILE, has_weights, no_weights, read_index
from castiron.checkpoints.tensor import StoredTensor
from castiron.errors import CastironError


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint, by name. Only headers are read."""
    if not has_weights(folder):
        raise no_weights(folder)
    if (folder / SINGLE_FILE).is_file():
        return read_file(folder / SINGLE_FILE)
    tensors = {}
    for shard, names in read_index(folder).items():
        path = folder / shard
        if not path.is_file():
            raise CastironError(f"The shard {path}, which {INDEX_FILE} names, is missing. Download it again.")
        stored = read_file(path)
        for name in names:
            if name not in stored:
                raise CastironError(f"{path} lacks tensor {name}, which {INDEX_FILE} promises. Download both again.")
            tensors[name] = stored[name]
    return tensors


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    try:
        # The library checks the header against the file, but does not tell where each tensor lies.
        with path.open("rb") as file, safe_open(path, framework="numpy"):
            header_size = int.from_bytes(file.read(8), "little")
            return json.loads(file.read(header_size)), 8 + header_size
    except OSError as error:
        raise CastironError(f"Cannot read {path}: {error.strerror or error}. Check the model's folder.") from error
    except SafetensorError as error:
        raise CastironError(f"{path} is cut short or damaged ({error}). Delete it and download it again.") from error


def read_metadata(path: Path) -> dict[str, str]:
    return _read_header(path)[0].get("__metadata__") or {}


def read_file(path: Path) -> dict[str, StoredTensor]:
    header, data_start = _read_header(path)
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            name, entry["dtype"].lower(), tuple(entry["shape"]), path, data_start + entry["data_offsets"][0]
        )
        for name, entry in header.items()
    }
