"""`castiron.Trainer`"""

import math
import threading
from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np

from castiron.checkpoints import read_file
from castiron.errors import CastironError
from castiron.ir.dtypes import Array
from castiron.ir.graph import STEP
from castiron.models.buffers import CONTEXT
from castiron.passes.backward import ZERO, gradient_name
from castiron.passes.optimizer import GRADIENT_NORM, MEASURE, STEPS_DONE, UPDATE
from castiron.primitives.dropout import SAMPLE_BITS
from castiron.runtime.compile import EVALUATE
from castiron.runtime.files import Location
from castiron.train.batches import Batches, Checked, Sample, require_targets, total
from castiron.train.blueprint import TrainingBlueprint
from castiron.train.buckets import GradientSum, buckets
from castiron.train.companions import companions
from castiron.train.folder import RunFolder, Saved
from castiron.train.options import OF_THE_MACHINE, TrainOptions
from castiron.train.ranks import Ranks
from castiron.train.tensors import TrainedTensors

MAX_STEPS = 2**24  # The arena counts them in an f32.

# What made the weights, which a checkpoint holds in their place.
_OF_THE_START = ("adapter", "random_weights", "lora_alpha", "lora_targets")
_OF_A_RANK = (*OF_THE_MACHINE, "micro_batch_tokens", "adapter")  # These may differ between ranks.


class Trainer:
    """Fine-tunes a model, given by its Hugging Face id or its folder. docs/training.md lists the options."""

    def __init__(self, source: Location | TrainingBlueprint, batch_tokens: int = 2048, **options: Any) -> None:
        if not isinstance(source, TrainingBlueprint):
            source = TrainingBlueprint.read(source, TrainOptions.of({"batch_tokens": batch_tokens, **options}))
        blueprint = source.fetched()
        self.options, self.config, self.plan = blueprint.options, blueprint.config, blueprint.compiled.plan
        self.context, self.micro_batch_tokens = blueprint.compiled.bounds[CONTEXT], blueprint.micro_batch_tokens
        self.summary = blueprint.summary
        self.recompute, self.device = blueprint.recompute, blueprint.compiled.backend.description
        self.notes: dict[str, Any] = {}  # Any JSON data. It is saved and resumed with the run.
        self.empty_samples = 0  # So far, those that had nothing to predict.

        self.program = program = blueprint.build()
        self._batches, self._tensors = Batches(program, self.config.vocab), TrainedTensors(blueprint, program)
        self._done: int | None = None  # `steps`, unless a step was cut short. Knowing it spares a wait for a GPU.
        self._ranks = Ranks()
        self._gradient_sum: GradientSum | None = None
        self._lock, self._own_states = threading.Lock(), set[str]()
        # Taken now, as the source may be gone by the time of a save.
        self._companions, self._source_folder = companions(blueprint), blueprint.files.folder.resolve()
        self._base_digest, self._digest = blueprint.digest(), blueprint.digest

    @property
    def _state(self) -> list[str]:
        return [f".{kind}" for kind in self.options.update.state]

    @property
    def steps(self) -> int:
        """How many updates the weights have had."""
        return int(self.program.read(STEPS_DONE)[0])

    @property
    def gradient_norm(self) -> float:
        """Of the last step, before clipping."""
        return float(self.program.read(GRADIENT_NORM)[0])

    def lr(self, step: int) -> float:
        return self.options.lr * (self.options.schedule.share(step) if self.options.schedule else 1)

    def step(self, samples: Iterable[Sample]) -> float:
        """One update, from samples of any lengths. Gives the mean loss per predicted token, from before it.

        A sample is a list of ids, or {"ids": ..., "loss_mask": ...} where the mask marks the tokens to predict.
        """
        checked, program = list(self._batches.check(samples)), self.program
        counts = [int(sample.predicts.sum()) for sample in checked]
        predicted = require_targets(sum(counts))
        with self._lock:
            number, self._done = (self.steps if self._done is None else self._done) + 1, None
            if len(checked) > 1 << SAMPLE_BITS or number > MAX_STEPS:
                raise CastironError(f"A run has at most {MAX_STEPS:,} steps, of {1 << SAMPLE_BITS:,} samples each.")
            high, low = divmod(self.options.seed, 2**32)
            program.input("dropout_key").view(np.uint32)[:] = low, high, number - 1
            for name, value in {
                "loss_scale": 1 / predicted,
                **self.options.update.scalars(self.lr(number), number),
            }.items():
                program.input(name)[0] = value

            program.run({}, ZERO)
            losses = list(self._batches.losses(own := self._share(checked), STEP, run_last=self._gradient_sum))
            if self._gradient_sum and not own:
                self._gradient_sum(None)
            program.run({}, MEASURE)
            loss = self._ranks.sum(total(losses)[0])[0] / predicted
            if not math.isfinite(loss + self.gradient_norm):
                raise CastironError(
                    f"Step {number} has a loss of {loss:.4g} and a gradient norm of {self.gradient_norm:.4g}, so the "
                    "weights were left as they were. Try a lower lr."
                )
            program.run({}, UPDATE)
            self._done = number
            self.empty_samples += counts.count(0)
        return loss

    def join(self, ranks: Ranks) -> None:
        """From now on every rank is given the same samples, and computes its share of them."""
        options = {name: value for name, value in asdict(self.options).items() if name not in _OF_A_RANK}
        gradients = [len(bucket.span) for bucket in buckets(self.program.compiled)]
        facts = {
            "the step that they start from. To resume, every host needs the output folder": self.steps,
            "their model": (self._digest(trained_too=True), gradients),
            "their options": options,
            "their instruction set. Set CASTIRON_ISA to one that all have": self.program.compiled.backend.kind,
        }
        ranks.agree(facts)
        self._ranks, self._gradient_sum = ranks, GradientSum(self.program, ranks)

    def _share(self, samples: list[Checked]) -> list[Checked]:
        useful = [each for each in samples if each.predicts.any()]
        return [useful[index] for index in self._ranks.share([len(each.ids) for each in useful])]

    def evaluate(self, samples: Iterable[Sample]) -> float:
        """The mean loss per predicted token, without dropout. Changes nothing."""
        with self._lock:
            own = islice(self._batches.check(samples), self._ranks.index, None, self._ranks.count)
            loss, count = self._ranks.sum(*total(self._batches.losses(own, EVALUATE, f".{EVALUATE}")))
        return loss / require_targets(int(count))

    def weights(self) -> dict[str, Array]:
        """Copies of the trained weights, named and shaped as in the checkpoint."""
        with self._lock:
            return self._tensors.copies()

    def gradients(self) -> dict[str, Array]:
        """Those of the last step, before clipping."""
        with self._lock:
            return self._tensors.copies(gradient_name(""))

    def save(self, folder: Location | RunFolder, overwrite: bool = False) -> None:
        """Write a model or an adapter that transformers and PEFT load, and what `resume` needs.

        The folder must be empty, or hold a checkpoint that this trainer wrote or resumed from, unless `overwrite`.
        """
        output = folder if isinstance(folder, RunFolder) else RunFolder(folder)
        output.check(self._source_folder, overwrite, self._own_states)
        with self._lock, output.held():
            options = asdict(self.options) | {"context": self.context, "micro_batch_tokens": self.micro_batch_tokens}
            lasting = {name: value for name, value in options.items() if name not in OF_THE_MACHINE + _OF_THE_START}
            if self.options.device == "cpu":  # Or a resumed run could land on a GPU, and round differently.
                lasting["device"] = "cpu"
            record = {"steps": self.steps, "options": lasting, "base": self._base_digest, "notes": self.notes}
            state = {name: tensor for kind in self._state for name, tensor in self._tensors.pending(kind).items()}
            self._own_states.add(name := output.new_state_name(self.steps))
            output.save(name, self._companions, self._tensors.pending(), state, record)

    @staticmethod
    def resume(folder: Location, **changes: Any) -> "Trainer":
        """Go on from `save`, to the same bits as an unbroken run, unless `changes` to the options say otherwise."""
        saved = RunFolder(folder).saved()
        trainer = Trainer(folder, **saved.record["options"] | changes)
        trainer._restore(saved)
        return trainer

    def _restore(self, saved: Saved) -> None:
        if saved.record["base"] != self._base_digest:
            raise CastironError(
                "The adapter's base model has changed since the run was saved. "
                "Restore it, or start a new run from the adapter."
            )
        tensors = read_file(saved.state)
        for kind in self._state:
            self._tensors.restore(tensors, kind)
        self.program.write(STEPS_DONE, np.array([saved.record["steps"]]))
        self.notes = saved.record["notes"]
        self._own_states.add(saved.state.name)
