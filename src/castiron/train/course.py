"""What `castiron train` decides from its data: the samples, their order, and defaults that suit their amount."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from castiron.data import Dataset, epoch_batches, load_dataset, split
from castiron.errors import CastironError, require_integer, require_number
from castiron.ir.dtypes import Array
from castiron.runtime.files import Location, ModelFiles
from castiron.text import Tokenizer
from castiron.train.options import Schedule, TrainOptions

DEFAULT_CONTEXT = 2048
_EPOCHS, _FEWEST_STEPS_AN_EPOCH, _WARMUP_SHARE, _LORA_LR = 3, 20, 0.05, 5e-4

Progress = Callable[[int, int], None]


@dataclass(frozen=True, kw_only=True)
class CourseOptions:
    """See docs/training.md."""

    epochs: float | None = None
    steps: int | None = None
    warmup: int | None = None
    decay: bool = True
    held_out: float = 0.0
    shuffle: bool = True
    too_long: str = "error"


def read_data(
    files: ModelFiles,
    path: Location,
    context: int | None,
    too_long: str,
    on_progress: Progress,
    now: datetime | None = None,
) -> Dataset:
    limit, tokenizer = files.config.max_context, Tokenizer(files.text_folder, now)
    context = (
        min(limit, DEFAULT_CONTEXT)
        if context is None
        else require_integer("For this model, context", context, 2, limit)
    )
    end_id = next(iter(files.end_ids()), None) if tokenizer.eos_id is None else tokenizer.eos_id
    return load_dataset(path, tokenizer, context, too_long=too_long, end_id=end_id, on_progress=on_progress)


class Course:
    def __init__(self, dataset: Dataset, course: CourseOptions, given: Mapping[str, Any], is_lora: bool) -> None:
        """`given` holds the `TrainOptions` that the user chose."""
        options = TrainOptions.of(given)
        self.dataset, self._shuffle, self._seed = dataset, course.shuffle, options.seed
        self.training, self.held_out = split(len(dataset), course.held_out, options.seed)
        self.tokens, longest = int(dataset.lengths[self.training].sum()), int(dataset.lengths.max())
        # Little data needs small steps, or it gets too few updates to be learned.
        modest = max(min(self.tokens // _FEWEST_STEPS_AN_EPOCH, options.batch_tokens), longest)
        self._batch_tokens = options.batch_tokens if "batch_tokens" in given else modest

        if course.steps is not None and course.epochs is not None:
            raise CastironError("Give --steps or --epochs, not both.")
        if course.steps is None:
            whole, part = divmod(
                require_number("epochs", _EPOCHS if course.epochs is None else course.epochs, 1e-9, 1e5), 1
            )
            self.steps = sum(len(self._epoch(each)) for each in range(int(whole)))
            self.steps += math.ceil(part * len(self._epoch(int(whole)))) if part else 0
        else:
            self.steps = require_integer("steps", course.steps, 1)
        warmup = math.ceil(_WARMUP_SHARE * self.steps) if course.warmup is None else course.warmup
        self.options = replace(
            options,
            batch_tokens=self._batch_tokens,
            context=longest,
            lr=_LORA_LR if is_lora and "lr" not in given else options.lr,
            schedule=Schedule(warmup, self.steps if course.decay else None),
        )

    def _epoch(self, number: int) -> list[Array]:
        return epoch_batches(self.dataset.lengths, self.training, self._batch_tokens, self._seed, number, self._shuffle)

    def batches(self, steps_done: int) -> Iterator[tuple[int, Array]]:
        """The epoch, from 1, and the samples of each step that is left."""
        every = ((epoch + 1, batch) for epoch in itertools.count() for batch in self._epoch(epoch))
        return itertools.islice(every, steps_done, max(self.steps, steps_done))
