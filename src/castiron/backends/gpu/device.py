"""What a GPU and Triton's interpreter have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from castiron.backends import Arena, Capacity, Run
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


Holes = Mapping[int, int]  # From the place of an argument to the index of the address that it takes.


class Device(Protocol):
    """One queue of work."""

    name: str
    target: Target

    def capacity(self) -> Capacity: ...

    def allocate(self, size: int) -> Arena: ...

    def load(self, routines: Sequence[Routine]) -> list[Any]: ...

    def launch(self, calls: Iterable[Call]) -> None: ...

    def template(self, calls: Sequence[tuple[Call, Holes]]) -> Run:
        """Launches nothing. Each call of the result fills the holes, and launches them in a caller's stream."""

    def record(self, calls: Iterable[Call]) -> Callable[[], None]:
        """Launches nothing. Each call of the result launches them all at once."""

    def time(self, groups: Sequence[Sequence[Call]]) -> list[float]:
        """Launch them, and give each group's seconds."""
