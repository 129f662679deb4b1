"""What a GPU and Triton's interpreter have in common."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from castiron.backends import Arena, Capacity
from castiron.backends.gpu.compiler import Routine
from castiron.backends.gpu.target import Target


class Matrix(NamedTuple):
    """The argument for a tensor descriptor."""

    address: int
    rows: int
    columns: int
    pitch: int


class Call(NamedTuple):
    function: Any  # From `load`.
    programs: int
    arguments: list[int | Matrix]


class Device(Protocol):
    """One queue of work."""

    name: str
    target: Target

    def capacity(self) -> Capacity: ...

    def allocate(self, size: int) -> Arena: ...

    def load(self, routines: Sequence[Routine]) -> list[Any]: ...

    def launch(self, calls: Iterable[Call], stream: int | None = None) -> None:
        """In its own queue, or in a caller's stream."""

    def record(self, calls: Iterable[Call]) -> Callable[[], None]:
        """Launches nothing. Each call of the result launches them all at once."""

    def time(self, groups: Sequence[Sequence[Call]]) -> list[float]:
        """Launch them, and give each group's seconds."""
