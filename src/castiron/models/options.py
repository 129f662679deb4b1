"""Typed, checked access to the settings in a model's JSON files."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from castiron.errors import CastironError

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """A key that is missing or null takes the default; with no default, it is an error."""

    values: Mapping[str, Any]
    origin: str = "config.json"

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, key: str, reason: str) -> NoReturn:
        state = f"sets {key} to {self.values[key]!r:.80}" if key in self else f"lacks {key}"
        raise CastironError(f"{self.origin} {state}: {reason}.")

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if key in self else default

    def size(self, key: str, default: int | None = None, limit: int = 2**20) -> int:
        value = self._get(key, default)
        if type(value) is not int or not 0 < value <= limit:
            self.refuse(key, f"it must be a whole number from 1 to {limit:,}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "it must be a number above 0")
        return float(value)

    def rate(self, key: str, default: float = 0.0) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= 1:
            self.refuse(key, "it must be a number from 0 to 1")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "it must be true or false")
        return value

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in choices:
            self.refuse(key, f"Castiron supports {', '.join(choices)}")
        return choices[value]

    def listed(self, key: str, count: int, fits: Callable[[Any], bool], kind: str) -> list[Any]:
        value = self.values.get(key)
        if not isinstance(value, list) or len(value) != count or not all(map(fits, value)):
            self.refuse(key, f"it must list {count} {kind}")
        return value

    def with_defaults(self, **defaults: Any) -> "Options":
        """For keys that are missing. One that is null stays so."""
        return Options({**defaults, **self.values}, self.origin)

    def section(self, key: str) -> "Options":
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "it must be an object")
        return Options(value, f"{key} in {self.origin}")

    def forbid(self, key: str, neutral: object = None) -> None:
        """Refuse an option that changes the maths in a way that we lack, unless it has its neutral value."""
        if key in self and self.values[key] != neutral:
            self.refuse(key, "this changes the model's maths in a way that Castiron does not support")
