"""The hub's cache, read directly: the library's own look-ups import a whole HTTP stack."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from castiron.checkpoints.json_file import read_json
from castiron.checkpoints.layout import INDEX_FILE, SINGLE_FILE, read_index
from castiron.errors import CastironError


@dataclass(frozen=True)
class Snapshot:
    """The cached files of one commit of a repository."""

    folder: Path  # <cache>/models--<owner>--<name>/snapshots/<commit>

    @classmethod
    def of_main_branch(cls, repo_id: str) -> Self | None:
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = Path(HF_HUB_CACHE, "--".join(["models", *repo_id.split("/")]))
        try:
            commit = (repository / "refs" / "main").read_text().strip()
        except OSError:
            return None
        return cls(repository / "snapshots" / commit)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def has_all_weights(self) -> bool:
        return self.has(SINGLE_FILE) or (self.has(INDEX_FILE) and all(map(self.has, read_index(self.folder))))

    def exists_upstream(self, name: str) -> bool | None:
        """Whether the commit has this file, or None if the cache cannot tell."""
        if (self._record(".no_exist") / name).exists():
            return False
        try:
            return name in read_json(self._record("trees").with_suffix(".json"))["files"]
        except (CastironError, KeyError):  # Only some kinds of download leave a listing.
            return None

    def mark_absent(self, names: Iterable[str]) -> None:
        """Record, as the library does, that the commit has no such files, so that nobody asks again."""
        markers = self._record(".no_exist")
        with contextlib.suppress(OSError):  # A shared cache may be read-only.
            markers.mkdir(parents=True, exist_ok=True)
            for name in names:
                (markers / name).touch()

    def _record(self, kind: str) -> Path:
        return self.folder.parent.parent / kind / self.folder.name
