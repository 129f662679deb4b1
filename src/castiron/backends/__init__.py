"""What a back end must provide. `reference` defines the results; the others make them fast."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from castiron.ir.dims import Sizes
from castiron.ir.dtypes import Array, DType
from castiron.ir.schedule import Schedule

ROW_MULTIPLE = 256  # No layout's panel straddles such a boundary.


class Limits(NamedTuple):
    bytes_a_second: float
    operations_a_second: float  # A multiplication and an addition count as two.


class Executable(Protocol):
    """A schedule's kernels, tied to one arena."""

    def store(self, name: str, values: Array, first_row: int) -> None:
        """Convert rows of a weight to its type and layout. `first_row` is a multiple of `ROW_MULTIPLE`."""

    def run(self, sizes: Sizes, kernels: range) -> None:
        """Run these kernels. Sizes that are left out keep their last values, at first their bounds."""


class Backend(Protocol):
    @property
    def description(self) -> str:
        """The device, for people."""

    def lower(self, schedule: Schedule) -> Schedule:
        """Choose layouts and add scratch buffers. Compiles nothing."""

    def measure_limits(self, weights: Array, dtype: DType) -> Limits | None:
        """Time the device at reading these bytes, and at products with weights of this type."""

    def bind(self, schedule: Schedule, memory: Array, offsets: Mapping[str, int], bounds: Sizes) -> Executable:
        """Make a lowered schedule runnable on `memory`, the arena's bytes."""
