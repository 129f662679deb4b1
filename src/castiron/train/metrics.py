"""metrics.jsonl, a line for each step, and its plot."""

import json
from pathlib import Path

from castiron.checkpoints.writing import write_bytes
from castiron.train.plot import loss_plot


class Metrics:
    def __init__(self, folder: Path, steps_done: int) -> None:
        """Lines for steps that no checkpoint kept are dropped, as is one that a kill cut short."""
        self._path = folder / "metrics.jsonl"
        lines = self._path.read_bytes().splitlines(keepends=True) if steps_done and self._path.exists() else []
        kept = [line for line in lines if line.endswith(b"}\n") and json.loads(line)["step"] <= steps_done]
        write_bytes(self._path, b"".join(kept))

    def add(self, record: dict[str, float]) -> None:
        with self._path.open("a") as file:
            print(json.dumps(record), file=file)

    def plot(self) -> None:
        if records := [json.loads(line) for line in self._path.read_bytes().splitlines()]:
            write_bytes(self._path.with_name("loss.svg"), loss_plot(records).encode())
