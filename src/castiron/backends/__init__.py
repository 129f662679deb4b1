"""What a back end must provide. `reference` defines the results; the others make them fast."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from castiron.ir.dims import Sizes
from castiron.ir.dtypes import Array, DType
from castiron.ir.graph import Specs
from castiron.ir.schedule import Schedule

ROW_MULTIPLE = 256  # No layout's panel straddles such a boundary.
UNBOUNDED = 2**62  # The bound of a size that the caller's memory alone limits.

Run = Callable[[Sequence[int], int], None]  # Takes the buffers' addresses, and a GPU's stream.


class Limits(NamedTuple):
    bytes_a_second: float
    operations_a_second: float  # A multiplication and an addition count as two.


class Capacity(NamedTuple):
    """Of the memory that holds an arena, in bytes."""

    name: str
    total: int
    available: int
    reserve: int = 0  # What a run takes of it beside the arena.


class Traits(NamedTuple):
    """How a device likes its work. The defaults suit a CPU."""

    tiled: bool = False  # Kernels work on tiles of rows: they read matrices either way round, and sum down columns.
    queued: bool = False  # `run` returns before the kernels end, so the host can stay a step ahead.
    invariant: bool = True  # A token's bits do not depend on what shares its step, so a cached prefix changes none.
    chunk_tokens: int = 512  # Beyond this, a larger step of generation gains no speed,
    micro_tokens: int = 4096  # nor a larger micro-batch,
    chunk_logits: int = 16 << 20  # nor a larger chunk of the loss.
    row_multiple: int = 1  # Training pads its sizes to this, so that the same ones come again.


class Arena(Protocol):
    """The plan's bytes, which start as zeros. Reads and writes take their turns among the kernels."""

    @property
    def address(self) -> int: ...

    def window(self, span: range) -> Array:
        """Bytes on the host that `send` makes those of the span. An arena has one."""

    def send(self) -> None: ...

    def write(self, offset: int, data: Array) -> None: ...

    def read(self, span: range) -> Array:
        """The result may be the bytes themselves, which the next kernel can change."""

    def read_later(self, span: range) -> Callable[[], Array]:
        """The bytes as the kernels so far will leave them. Only the call for them waits."""

    def expect(self, offset: int | None) -> None:
        """Weights are about to be written up to here. None says that they all have been."""


class Executable(Protocol):
    """A schedule's kernels, tied to one arena."""

    def store(self, name: str, values: Array, first_row: int) -> None:
        """Convert rows of a weight to its type and layout. `first_row` is a multiple of `ROW_MULTIPLE`.

        Values that are in a block format must be in the weight's own.
        """

    def run(self, sizes: Sizes, kernels: range) -> None:
        """Run these kernels. Sizes that are left out keep their last values, at first their bounds."""

    def time(self, sizes: Sizes, kernels: range) -> list[float]:
        """Run them, and give each one's seconds."""


class Backend(Protocol):
    def __hash__(self) -> int: ...

    @property
    def description(self) -> str:
        """The device, for people."""

    @property
    def kind(self) -> str:
        """What its plans depend on: "cuda", "reference", or the name of a CPU's instruction set."""

    @property
    def traits(self) -> Traits: ...

    def capacity(self) -> Capacity: ...

    def chains(self, first: Specs, second: Specs) -> bool:
        """Whether two layers with these weights are faster as one kernel."""

    def lower(self, schedule: Schedule, bounds: Sizes) -> Schedule:
        """Choose layouts and add scratch buffers. Compiles nothing."""

    def allocate(self, size: int, sparse: range) -> Arena:
        """`sparse` is a span that will fill a little in many places."""

    def bind(self, schedule: Schedule, arena: Arena, offsets: Mapping[str, int], bounds: Sizes) -> Executable:
        """Make a lowered schedule runnable."""

    def load(self, schedule: Schedule, bounds: Sizes, names: Sequence[str]) -> Callable[[Sizes], Run]:
        """The same with no arena: a run is given the addresses of `names`. No sizes will need more code."""

    def measure_limits(self, arena: Arena, weights: range, dtype: DType) -> Limits | None:
        """Time the device at reading these bytes, and at products with weights of this type."""
