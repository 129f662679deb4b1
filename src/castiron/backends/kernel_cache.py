"""Compiled objects on disk. A damaged entry is a miss, and a cache that cannot be written is no cache."""

import contextlib
import hashlib
import os
import threading

from castiron.cache import cache_folder

_DIGEST_BYTES = 32


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        entry = (cache_folder("kernels") / key).read_bytes()
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    return code if entry[:_DIGEST_BYTES] == _seal(key, code) else None


def write(key: str, code: bytes) -> None:
    draft = cache_folder("kernels") / f"{key}.{os.getpid()}.{threading.get_ident()}"
    with contextlib.suppress(OSError):
        try:
            draft.write_bytes(_seal(key, code) + code)
            draft.replace(draft.with_name(key))
        finally:
            draft.unlink(missing_ok=True)
