"""A run's output folder: a model or an adapter as Hugging Face reads it, and what resuming needs.

A save writes a new state file, and then replaces the weights, whose header names that file. That one rename is the
commit: whenever the save stops, the weights and their state agree.
"""

import fcntl
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from castiron.checkpoints import ADAPTER_CONFIG, ADAPTER_FILE, SINGLE_FILE, read_metadata
from castiron.checkpoints.layout import INDEX_FILE, read_index
from castiron.checkpoints.writing import DRAFT_SUFFIX, PendingTensor, replace_files, safetensors_content
from castiron.errors import CastironError, user_path
from castiron.runtime.files import Location
from castiron.train.companions import COMPANION_NAMES

FORMAT_VERSION = 1
METRICS, PLOT = "metrics.jsonl", "loss.svg"
_WEIGHT_FILES = (SINGLE_FILE, ADAPTER_FILE, INDEX_FILE)


class Saved(NamedTuple):
    state: Path
    record: dict[str, Any]


class RunFolder:
    def __init__(self, path: Location) -> None:
        self.path = user_path(path).absolute()
        self.training, self._held = self.path / "training", False

    def _state_name(self) -> str | None:
        """That of the folder's checkpoint, if it has one."""
        weights = self.path / (ADAPTER_FILE if (self.path / ADAPTER_CONFIG).exists() else SINGLE_FILE)
        return read_metadata(weights).get("castiron_state") if weights.exists() else None

    @property
    def has_model(self) -> bool:
        return any((self.path / name).exists() for name in _WEIGHT_FILES)

    def saved(self) -> Saved:
        state = self.training / Path(self._state_name() or "none").name
        if not state.exists():
            instead = " A new run can start from its weights: give it as the model." * self.has_model
            raise CastironError(f"{self.path} holds no checkpoint that a run can resume from.{instead}")
        record = json.loads(read_metadata(state)["castiron"])
        if record["version"] > FORMAT_VERSION:
            raise CastironError(f"{self.path} has format {record['version']}, from a newer Castiron. Upgrade it.")
        return Saved(state, record)

    def check(self, source: Path, overwrite: bool, own_states: Collection[str] = ()) -> None:
        """Refuse a folder that holds work other than one of `own_states`."""
        if self.path.exists() and not self.path.is_dir():
            raise CastironError(f"{self.path} is a file. Give a folder for the output.")
        if not self.path.exists() or (own_states and self._state_name() in own_states):
            return
        if self.path.resolve() == source:
            raise CastironError(
                f"{self.path} holds the model that is being trained. Give another folder for the output."
            )
        # A run that stopped before its first save was complete has left nothing of worth.
        litter = {self.training.name, METRICS, PLOT} if (self.training / "lock").exists() else set()
        litter.update(COMPANION_NAMES if litter and any(self.training.glob("state-*")) else ())
        names = {each.name for each in self.path.iterdir() if not each.name.endswith(DRAFT_SUFFIX)}
        if names - litter and not overwrite:
            raise CastironError(f"{self.path} holds other work. Give another folder, resume its run, or overwrite it.")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other runs out. The system lets go if this process dies."""
        if self._held:
            yield
            return
        try:
            self.training.mkdir(parents=True, exist_ok=True)
            lock = (self.training / "lock").open("a")
        except OSError as error:
            raise CastironError(f"Cannot write to {self.path}: {error.strerror}. Give another folder.") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CastironError(
                    f"Another run is writing to {self.path}. Stop it, or give another folder."
                ) from None
            self._held = True
            try:
                yield
            finally:
                self._held = False

    @staticmethod
    def new_state_name(steps: int) -> str:
        return f"state-{steps}-{os.urandom(8).hex()}.safetensors"

    def save(
        self,
        name: str,
        companions: Mapping[str, bytes],
        weights: Mapping[str, PendingTensor],
        state: Mapping[str, PendingTensor],
        record: Mapping[str, Any],
    ) -> None:
        target = ADAPTER_FILE if ADAPTER_CONFIG in companions else SINGLE_FILE
        shards = list(read_index(self.path)) if (self.path / INDEX_FILE).exists() else []
        replace_files(
            {
                self.training / name: safetensors_content(
                    state, {"castiron": json.dumps({"version": FORMAT_VERSION, **record})}
                ),
                **{self.path / file: [content] for file, content in companions.items()},
                self.path / target: safetensors_content(weights, {"format": "pt", "castiron_state": name}),
            }
        )
        # What an overwritten model left would be taken for a part of this one.
        stale = [
            self.path / file
            for file in (*COMPANION_NAMES, *_WEIGHT_FILES, *shards)
            if file not in (target, *companions)
        ]
        for path in (*stale, *(each for each in self.training.glob("state-*") if each.name != name)):
            path.unlink(missing_ok=True)
