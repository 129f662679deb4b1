"""What a user can choose about training."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from castiron.backends import Capacity
from castiron.errors import CastironError, require_integer, require_number
from castiron.models.lora import MAX_RANK
from castiron.passes.optimizer import Optimizer

MAX_BATCH_TOKENS = 2**24
DEFAULT_MEMORY_SHARE = 0.75
_FINAL_SHARE = 0.1

# A resumed run may set these anew. Only the device changes any bit of a result.
OF_THE_MACHINE = ("device", "threads", "memory", "recompute", "guard")


class Schedule(NamedTuple):
    """The rate rises linearly over `warmup` steps, then falls on a cosine to a tenth at step `steps`, if set."""

    warmup: int
    steps: int | None = None

    def share(self, step: int) -> float:
        """Of the full rate, in step number `step`, from 1."""
        if step <= self.warmup:
            return step / self.warmup
        if self.steps is None:
            return 1.0
        done = min((step - self.warmup) / max(self.steps - self.warmup, 1), 1)
        return _FINAL_SHARE + (1 - _FINAL_SHARE) * (1 + math.cos(math.pi * done)) / 2


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """See docs/training.md."""

    batch_tokens: int = 2048
    precision: str = "bf16"
    optimizer: str = "adamw"
    lr: float = 1e-4
    weight_decay: float = 0.0
    clip: float | None = 1.0
    dropout: float | None = None
    lora_rank: int | None = None
    seed: int = 0
    device: str = "auto"
    threads: int | None = None
    schedule: Schedule | None = None
    momentum: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    lora_targets: Sequence[str] | None = None
    weights: str | None = None
    adapter: str | None = None
    random_weights: bool = False
    context: int | None = None
    memory: int | str | None = None
    micro_batch_tokens: int | None = None
    recompute: bool | None = None
    guard: bool = False

    def __post_init__(self) -> None:
        for name, choices in {"precision": ("bf16", "f32"), "optimizer": ("adamw", "sgd")}.items():
            if getattr(self, name) not in choices:
                raise CastironError(f"{name} must be {' or '.join(choices)}, not {getattr(self, name)!r}.")
        for name, (require, low, high) in _RANGES.items():
            if getattr(self, name) is not None or (getattr(TrainOptions, name) is not None and name != "clip"):
                object.__setattr__(self, name, require(name, getattr(self, name), low, high))
        betas = tuple(require_number("Each of betas", beta, 0, 0.999999) for beta in self._pair("betas"))
        object.__setattr__(self, "betas", betas)
        if self.schedule is not None:
            warmup, steps = self._pair("schedule")
            steps = None if steps is None else require_integer("The schedule's steps", steps, 1)
            object.__setattr__(self, "schedule", Schedule(require_integer("warmup", warmup, 0), steps))
        if self.momentum and self.optimizer != "sgd":
            raise CastironError("momentum is for sgd. For adamw, set betas.")

    def _pair(self, name: str) -> Sequence[Any]:
        pair = getattr(self, name)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise CastironError(f"{name} must be two numbers, not {pair!r}.")
        return pair

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> "TrainOptions":
        if unknown := keywords.keys() - {field.name for field in fields(TrainOptions)}:
            raise CastironError(f"Training has no option {min(unknown)!r}. Check its spelling.")
        return TrainOptions(**keywords)

    @property
    def update(self) -> Optimizer:
        return Optimizer(self.optimizer, self.weight_decay, self.clip, self.momentum, self.betas, self.epsilon)

    def budget(self, capacity: Capacity) -> int:
        """In bytes. The default does not depend on what is free, so that the same command plans the same run."""
        if self.memory is None:
            return int(DEFAULT_MEMORY_SHARE * capacity.total)
        if not (size := re.fullmatch(r"(\d+\.?\d*) *([KMGT]?)(I?B)?", str(self.memory).strip().upper())):
            raise CastironError(f"memory must be a size such as 6G or 800M, not {self.memory!r}.")
        return int(float(size[1]) * (1 << 10 * " KMGT".index(size[2] or " ")))


_RANGES: dict[str, tuple[Any, float, float]] = {
    "batch_tokens": (require_integer, 2, MAX_BATCH_TOKENS),
    "micro_batch_tokens": (require_integer, 2, MAX_BATCH_TOKENS),
    "context": (require_integer, 2, MAX_BATCH_TOKENS),
    "lora_rank": (require_integer, 1, MAX_RANK),
    "seed": (require_integer, 0, 2**64 - 1),
    "lr": (require_number, 0, 1000),
    "weight_decay": (require_number, 0, 1000),
    "clip": (require_number, 1e-30, 1e30),
    "dropout": (require_number, 0, 1),
    "lora_dropout": (require_number, 0, 1),
    "momentum": (require_number, 0, 1),
    "epsilon": (require_number, 1e-30, 1),
    "lora_alpha": (require_number, 1e-6, 1e6),
}
