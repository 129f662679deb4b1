"""The hub's cache, read directly: the library's own look-ups import a whole HTTP stack."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from castiron.checkpoints.gguf_file import split_names
from castiron.checkpoints.json_file import read_json
from castiron.checkpoints.layout import INDEX_FILE, SINGLE_FILE, read_index
from castiron.errors import CastironError

_OWN_LISTINGS = ".castiron"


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

    def has_all_parts(self, model: str) -> bool:
        return all(map(self.has, split_names(model)))

    def known_files(self) -> list[str]:
        """The commit's files, or failing that the cached ones."""
        cached = (path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())
        return self.listing() or list(cached)

    def listing(self) -> list[str] | None:
        """All the files of the commit, or None if the cache cannot tell. Only some kinds of download leave a list."""
        for kind in ("trees", _OWN_LISTINGS):
            with contextlib.suppress(CastironError, KeyError, TypeError):
                return list(map(str, read_json(self._record(kind).with_suffix(".json"))["files"]))
        return None

    def keep_listing(self, files: Iterable[str]) -> None:
        """What a tag means depends on the files that were not downloaded, too."""
        path = self._record(_OWN_LISTINGS).with_suffix(".json")
        with contextlib.suppress(OSError):  # A shared cache may be read-only.
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps({"files": sorted(files)}))

    def exists_upstream(self, name: str) -> bool | None:
        """Whether the commit has this file, or None if the cache cannot tell."""
        if (self._record(".no_exist") / name).exists():
            return False
        listing = self.listing()
        return None if listing is None else name in listing

    def mark_absent(self, names: Iterable[str]) -> None:
        """Record, as the library does, that the commit has no such files, so that nobody asks again."""
        markers = self._record(".no_exist")
        with contextlib.suppress(OSError):  # A shared cache may be read-only.
            markers.mkdir(parents=True, exist_ok=True)
            for name in names:
                (markers / name).touch()

    def _record(self, kind: str) -> Path:
        return self.folder.parent.parent / kind / self.folder.name
