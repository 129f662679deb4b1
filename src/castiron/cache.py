"""Where Castiron keeps what it can make again."""

import contextlib
import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    """A folder that only the user can read. If it cannot be made, that shows when an entry is written."""
    folder = Path(os.environ.get("CASTIRON_CACHE") or platformdirs.user_cache_dir("castiron")) / kind
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
