"""A whole run from a data file to an output folder, which can stop at any moment and resume."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, fields
from datetime import datetime
from typing import Any

from castiron.errors import CastironError
from castiron.machine import default_threads, total_memory
from castiron.runtime.devices import open_backend
from castiron.runtime.files import Location, ModelFiles, lasting_name
from castiron.train.blueprint import TrainingBlueprint
from castiron.train.course import Course, CourseOptions, Progress, read_data
from castiron.train.folder import RunFolder, Saved
from castiron.train.metrics import Metrics
from castiron.train.options import DEFAULT_MEMORY_SHARE, OF_THE_MACHINE
from castiron.train.ranks import Ranks
from castiron.train.trainer import Trainer

_SPLIT = "micro_batch_tokens"  # It changes the rounding, but a run that moves to less memory needs a smaller one.
_EVALUATIONS = 10  # Of the held-out samples, over a run.


class Run:
    def __init__(
        self,
        source: Location,
        data: Location,
        out: Location,
        given: Mapping[str, Any],
        resume: bool,
        overwrite: bool,
        on_progress: Progress,
        ranks: Ranks,
    ) -> None:
        """`given` holds the `CourseOptions` and `TrainOptions` that the user chose. Every refusal comes first."""
        self.folder, self.ranks = RunFolder(out), ranks
        given = {**_share_of_the_host(ranks, given), **given} if ranks.count > 1 else given
        saved = self.folder.saved() if resume and self.folder.has_model else None
        notes = (
            saved.record["notes"] if saved else {"started": datetime.now().isoformat(), "source": lasting_name(source)}
        )
        if saved:
            given = self._continued(saved, lasting_name(source), given)
        of_course = {field.name for field in fields(CourseOptions)}
        course_options = CourseOptions(**{name: given[name] for name in of_course & given.keys()})
        chosen = {name: value for name, value in given.items() if name not in of_course}

        files = (
            ModelFiles.open(out)
            if saved
            else ModelFiles.open(source, chosen.get("adapter"), chosen.get("random_weights", False))
        )
        # Some chat templates write the date, and a resumed run must see the same samples.
        started = datetime.fromisoformat(notes["started"])
        dataset = read_data(files, data, chosen.get("context"), course_options.too_long, on_progress, started)
        if notes.get("data", dataset.fingerprint) != dataset.fingerprint:
            raise CastironError(f"{data} is not the data that the run in {out} began with. Start a new run from {out}.")
        self.course = Course(
            dataset, course_options, chosen, is_lora="lora_rank" in chosen or files.adapter is not None
        )

        if saved:
            machine = {name: chosen[name] for name in (*OF_THE_MACHINE, _SPLIT) if name in chosen}
            self.trainer = Trainer.resume(out, schedule=self.course.options.schedule, **machine)
        else:
            blueprint = TrainingBlueprint.of(files, self.course.options)
            if ranks.leads:
                self.folder.check(files.folder.resolve(), overwrite)
            self.trainer = Trainer(blueprint)
        lasting = {name: value for name, value in given.items() if name not in OF_THE_MACHINE}
        self.trainer.notes = notes | {"data": dataset.fingerprint, "given": lasting}
        if self.trainer.steps > self.course.steps:
            raise CastironError(
                f"The run in {out} is at step {self.trainer.steps:,} already. Ask for more steps than that."
            )
        if ranks.count > 1:
            ranks.agree({"their data": dataset.fingerprint, "their course": (course_options, self.course.steps)})
            self.trainer.join(ranks)

    def _continued(self, saved: Saved, source: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options that the run began with. Only its length and those of the machine may change."""
        notes, lengths = saved.record["notes"], ("steps", "epochs")
        if "given" not in notes:
            raise CastironError(f"The run in {self.folder.path} was saved from Python. Go on with Trainer.resume.")
        before = notes["given"]
        in_effect = asdict(CourseOptions()) | saved.record["options"] | before
        for name, value in given.items():
            if name not in (*OF_THE_MACHINE, _SPLIT, *lengths) and in_effect.get(name) != value:
                option = f"--{name.replace('_', '-')}"
                began = f"with {option} {before[name]}" if name in before else f"without {option}"
                raise CastironError(f"The run in {self.folder.path} began {began}. To resume it, leave {option} out.")
        if source not in (notes["source"], lasting_name(self.folder.path)):
            raise CastironError(f"The run in {self.folder.path} began from {notes['source']}. To resume it, give that.")
        resized = any(name in given for name in lengths)
        return {name: value for name, value in before.items() if not (resized and name in lengths)} | dict(given)

    @contextmanager
    def started(self) -> Iterator[None]:
        """Take the folder, for `steps` and `save`. Only the leading rank writes."""
        with self.folder.held() if self.ranks.leads else nullcontext():
            self._metrics = Metrics(self.folder, self.trainer.steps) if self.ranks.leads else None
            yield

    def steps(self, seconds_between_saves: float) -> Iterator[dict[str, float]]:
        """Train, and give each step's line of the metrics. The caller saves at the end."""
        trainer, course, last_save = self.trainer, self.course, time.monotonic()
        for epoch, batch in course.batches(trainer.steps):
            start = time.perf_counter()
            loss = trainer.step([course.dataset[index] for index in batch])
            step, seconds = trainer.steps, time.perf_counter() - start  # On a GPU, the first waits for the update.
            record = {
                "step": step,
                "loss": loss,
                "epoch": epoch,
                "lr": trainer.lr(step),
                "gradient_norm": trainer.gradient_norm,
                "tokens": int(course.dataset.lengths[batch].sum()),
                "seconds": round(seconds, 4),
            }
            if len(course.held_out) and (step % math.ceil(course.steps / _EVALUATIONS) == 0 or step == course.steps):
                record["held_out_loss"] = trainer.evaluate(course.dataset[index] for index in course.held_out)
            if self._metrics:
                self._metrics.add(record)
            if time.monotonic() - last_save >= seconds_between_saves and step < course.steps:
                self.save()
                last_save = time.monotonic()
            yield record

    def save(self) -> None:
        if self._metrics:
            self.trainer.save(self.folder, overwrite=True)  # Checked at the start, and held since.
            self._metrics.publish()


def _share_of_the_host(ranks: Ranks, given: Mapping[str, Any]) -> dict[str, Any]:
    if open_backend(given.get("device", "auto"), 1).traits.queued:
        raise CastironError("Several ranks can train only on CPUs. Give --device cpu, or run one rank on the GPU.")
    memory = int(DEFAULT_MEMORY_SHARE * total_memory()) // ranks.on_this_host
    return {"threads": max(default_threads() // ranks.on_this_host, 1), "memory": memory}
