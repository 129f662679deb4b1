"""The header of a GGUF file, with every count and size checked against the file.

The `gguf` library names the types, but its reader takes seconds over a vocabulary and trusts what it reads.
"""

import functools
import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from castiron.checkpoints.tensor import StoredTensor
from castiron.errors import CastironError

MAX_HEADER_BYTES, MAX_ENTRIES, MAX_STRINGS = 256 << 20, 1 << 16, 1 << 24
SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)

# By their number in a file.
_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
_STRING, _ARRAY, _MOST_AXES = 8, 9, 4


class GgufFile(NamedTuple):
    metadata: dict[str, Any]  # Numbers, strings, lists of strings and arrays of numbers.
    tensors: dict[str, StoredTensor]


def split_names(name: str) -> list[str]:
    """The names of all the parts of a model, given any of them."""
    if not (found := SPLIT_NAME.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{part + 1:05}-of-{found[3]}{found[4]}" for part in range(max(int(found[3]), 1))]


def read_gguf(path: Path) -> GgufFile:
    """The parts of a split model count as one file."""
    own = _read_part(path)
    count = own.metadata.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return own
    names = split_names(path.name)
    if len(names) != count:
        raise CastironError(f"{path} is one of {count} parts. Name them as NAME-00001-of-{count:05}.gguf and so on.")
    parts = [own if name == path.name else _read_part(path.with_name(name)) for name in names]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    in_order = [str(part.metadata.get("split.no")) for part in parts] == list(map(str, range(count)))
    if not in_order or len(tensors) != sum(len(part.tensors) for part in parts):
        raise CastironError(f"The parts beside {path} do not belong together. Download them again.")
    return GgufFile(parts[0].metadata, tensors)


def _read_part(path: Path) -> GgufFile:
    try:
        facts = path.stat()
        return _parse(path.absolute(), facts.st_size, (facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns))
    except OSError as error:
        raise CastironError(f"Cannot read {path}: {error.strerror}.") from error


@functools.lru_cache(1)  # The config, the weights and the tokenizer each ask for it.
def _parse(path: Path, size: int, version: object) -> GgufFile:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise CastironError(f"{path} is not a GGUF file. Give one, or the folder that holds a model's config.json.")
        with mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
            return _Header(path, data, size).read()


class _Header:
    def __init__(self, path: Path, data: mmap.mmap, size: int) -> None:
        self._path, self._data, self._size, self._at, self._strings_left = path, data, size, 4, MAX_STRINGS

    def _refuse(self, cause: str) -> NoReturn:
        raise CastironError(f"{self._path} is cut short or damaged: {cause}. Download it again.")

    def _overrun(self) -> NoReturn:
        end = "the file" if len(self._data) == self._size else f"the {MAX_HEADER_BYTES >> 20} MiB that it may take"
        self._refuse(f"its header runs past {end}")

    def _numbers(self, kind: str, count: int) -> np.ndarray:
        start, self._at = self._at, self._at + np.dtype(kind).itemsize * count
        if self._at > len(self._data):
            self._overrun()
        return np.frombuffer(self._data[start : self._at], f"<{kind}")

    def _number(self, kind: str) -> Any:
        return self._numbers(kind, 1).item()

    def _strings(self, count: int) -> list[str]:
        self._strings_left -= count
        if self._strings_left < 0:
            self._refuse(f"it claims more than {MAX_STRINGS:,} strings")
        data, at, end, found, length_at = self._data, self._at, len(self._data), [], struct.Struct("<Q").unpack_from
        for _ in range(count):
            if (start := at + 8) > end or (at := start + length_at(data, at)[0]) > end:
                self._overrun()
            found.append(data[start:at].decode(errors="replace"))
        self._at = at
        return found

    def _value(self, key: str) -> Any:
        kind = self._number("u4")
        listed = kind == _ARRAY
        kind, count = (self._number("u4"), self._number("u8")) if listed else (kind, 1)
        if kind == _STRING:
            return self._strings(count) if listed else self._strings(1)[0]
        if kind not in _NUMBERS:
            self._refuse(f"{key!r:.80} has a value of the unknown type {kind}")
        return self._numbers(_NUMBERS[kind], count) if listed else self._number(_NUMBERS[kind])

    def _entries(self, count: int, read: Any) -> dict[str, Any]:
        if count > MAX_ENTRIES:
            self._refuse(f"it claims {count:,} settings or tensors, and {MAX_ENTRIES:,} is the limit")
        found = {}
        for _ in range(count):
            (name,) = self._strings(1)
            if name in found:
                self._refuse(f"it holds {name!r:.80} twice")
            found[name] = read(name)
        return found

    def _tensor(self, name: str) -> tuple[tuple[int, ...], int, int]:
        if not 0 < (axes := self._number("u4")) <= _MOST_AXES:
            self._refuse(f"tensor {name!r:.80} has {axes} axes")
        return tuple(self._numbers("u8", axes).tolist()[::-1]), self._number("u4"), self._number("u8")

    def read(self) -> GgufFile:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        if (version := self._number("u4")) not in (2, 3):
            kind = "is big-endian" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
            raise CastironError(f"{self._path} {kind}. Castiron reads little-endian files of versions 2 and 3.")
        tensor_count, key_count = self._numbers("u8", 2).tolist()
        metadata, listed = self._entries(key_count, self._value), self._entries(tensor_count, self._tensor)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment.bit_count() != 1 or alignment < 0:
            self._refuse(f"its alignment is {alignment!r:.20}")
        origin, tensors = self._at + -self._at % alignment, {}
        end = origin
        for name, (shape, kind, offset) in sorted(listed.items(), key=lambda entry: entry[1][2]):
            if kind not in GGML_QUANT_SIZES:
                raise CastironError(f"Tensor {name!r:.80} in {self._path} has the unknown format number {kind}.")
            (block, block_bytes), start = GGML_QUANT_SIZES[kind], origin + offset
            if shape[-1] % block or start < end or start % alignment:
                self._refuse(f"tensor {name!r:.80} is out of place, or its rows are not whole blocks")
            if (end := start + math.prod(shape) // block * block_bytes) > self._size:
                self._refuse(f"tensor {name!r:.80} ends {end - self._size:,} bytes past the file")
            tensors[name] = StoredTensor(name, GGMLQuantizationType(kind).name.lower(), shape, self._path, start)
        return GgufFile(metadata, tensors)
