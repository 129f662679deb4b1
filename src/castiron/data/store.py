"""Datasets on disk. A damaged entry is a miss, and a cache that cannot be written is no cache."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from castiron.cache import cache_folder
from castiron.data.dataset import Dataset

_ABANDONED_SECONDS = 3600


def cached(key: str, write: Callable[[IO[bytes]], None]) -> Dataset:
    """The entry under `key`, made with `write` if it is missing."""
    entry = cache_folder("data") / key
    with contextlib.suppress(OSError, ValueError):
        return _mapped(entry)
    with contextlib.suppress(OSError):
        _publish(entry, write)
        return _mapped(entry)
    with tempfile.TemporaryFile() as file:
        write(file)
        return _mapped(file)


def _mapped(file: Path | IO[bytes]) -> Dataset:
    return Dataset(np.asarray(np.memmap(file, np.uint8, "r")))


def _publish(entry: Path, write: Callable[[IO[bytes]], None]) -> None:
    _remove_abandoned_drafts(entry.parent)
    descriptor, draft = tempfile.mkstemp(suffix=".draft", dir=entry.parent)
    try:
        with open(descriptor, "wb") as file:
            write(file)
        os.replace(draft, entry)
    finally:
        Path(draft).unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A killed run cannot remove its own, and it may hold gigabytes."""
    for draft in folder.glob("*.draft"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
