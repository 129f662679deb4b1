"""metrics.jsonl, a line for each step, and its plot."""

import contextlib
import json
from pathlib import Path

from castiron.checkpoints.writing import replace_files
from castiron.train.folder import METRICS, PLOT, RunFolder
from castiron.train.plot import loss_plot


def _read(path: Path) -> list[dict[str, float]]:
    """Without any line that a kill cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and record.keys() >= {"step", "loss"}]


class Metrics:
    def __init__(self, folder: RunFolder, steps_done: int) -> None:
        """Steps that no checkpoint kept are dropped. A model that is to be overwritten keeps its own until it is."""
        self._final = folder.path / METRICS
        self._path = folder.training / METRICS if folder.has_model and not steps_done else self._final
        kept = [record for record in _read(self._path) if record["step"] <= steps_done]
        replace_files({self._path: (json.dumps(record).encode() + b"\n" for record in kept)})

    def add(self, record: dict[str, float]) -> None:
        with self._path.open("a") as file:
            print(json.dumps(record), file=file)

    def publish(self) -> None:
        """After a save."""
        self._path = self._path.replace(self._final)
        if records := _read(self._path):
            replace_files({self._path.with_name(PLOT): [loss_plot(records).encode()]})
