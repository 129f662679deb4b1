"""How a request's tokens are drawn."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any

from castiron.errors import CastironError, require_integer, require_number
from castiron.models import Options


@dataclass(frozen=True)
class Sampling:
    """All fields but the seed are named as in `Setting`."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, 0, 1000)
        require_integer("top_k", self.top_k, 0, 2**31)
        require_number("top_p", self.top_p, 0, 1)
        require_number("min_p", self.min_p, 0, 1)
        require_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        require_number("presence_penalty", self.presence_penalty, -1000, 1000)
        require_number("frequency_penalty", self.frequency_penalty, -1000, 1000)
        require_integer("seed", self.seed, -(2**63), 2**64 - 1)

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    @staticmethod
    def from_config(config: Options) -> "Sampling":
        """A model's own defaults. As in transformers, they are greedy unless `do_sample` is set."""
        given = {key: config.values[key] for key in ("top_k", "top_p", "min_p", "repetition_penalty") if key in config}
        if config.flag("do_sample", False):
            given["temperature"] = config.values["temperature"] if "temperature" in config else 1.0
        try:
            return Sampling(**given)
        except CastironError as error:
            raise CastironError(f"In {config.origin}, {error}") from None

    def overridden(self, **settings: Any) -> "Sampling":
        """None keeps a default, except that the seed is then a fresh one."""
        if unknown := settings.keys() - {field.name for field in fields(self)}:
            raise CastironError(f"There is no sampling setting {min(unknown)!r}. Check its spelling.")
        given = {name: value for name, value in settings.items() if value is not None}
        return replace(self, **{"seed": int.from_bytes(os.urandom(8))} | given)
