"""Compiled objects on disk. A damaged entry is a miss, and a cache that cannot be written is no cache."""

import contextlib
import hashlib
import os
import threading
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("CASTIRON_CACHE") or platformdirs.user_cache_dir("castiron")) / "kernels"


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    return code if entry[:_DIGEST_BYTES] == _seal(key, code) else None


def write(key: str, code: bytes) -> None:
    draft = folder() / f"{key}.{os.getpid()}.{threading.get_ident()}"
    with contextlib.suppress(OSError):
        draft.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(_seal(key, code) + code)
            draft.replace(draft.with_name(key))
        finally:
            draft.unlink(missing_ok=True)
