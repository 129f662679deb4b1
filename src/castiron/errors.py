"""The one exception that users are meant to see, and checks of their arguments that raise it."""

import math
import numbers
import os
from pathlib import Path


class CastironError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


def require_integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)) or not low <= int(value) <= high:
        raise CastironError(f"{name} must be a whole number {_span(low, high)}, not {value!r:.40}.")
    return int(value)


def require_number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)) or not low <= float(value) <= high:
        raise CastironError(f"{name} must be a number {_span(low, high)}, not {value!r:.40}.")
    return float(value)


def user_path(name: str | os.PathLike[str]) -> Path:
    """As in a shell, a leading ~ that names no user stays as it is."""
    return Path(os.path.expanduser(name))


def _span(low: float, high: float) -> str:
    return f"from {low:,} up" if high == math.inf else f"from {low:,} to {high:,}"
