"""The GPU back end, on whichever device it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from castiron.backends import Arena, Capacity, Limits, Run, Traits
from castiron.backends.gpu import limits, lowering
from castiron.backends.gpu.borrowing import Borrowing
from castiron.backends.gpu.device import Device
from castiron.backends.gpu.executable import GpuProgram
from castiron.backends.gpu.kernels.matmul import chain
from castiron.ir.dims import Sizes
from castiron.ir.dtypes import DType
from castiron.ir.graph import Specs
from castiron.ir.schedule import Schedule


@dataclass(frozen=True)
class GpuBackend:
    device: Device
    kind = "cuda"
    traits = Traits(
        tiled=True,
        queued=True,
        invariant=False,
        chunk_tokens=2048,
        micro_tokens=16384,
        chunk_logits=512 << 20,
        row_multiple=128,
    )

    @property
    def description(self) -> str:
        return f"GPU ({self.device.name})"

    def capacity(self) -> Capacity:
        return self.device.capacity()

    def chains(self, first: Specs, second: Specs) -> bool:
        return chain.wins(first, second)

    def lower(self, schedule: Schedule, bounds: Sizes) -> Schedule:
        return lowering.lower(self.device.target, schedule, bounds)

    def allocate(self, size: int, sparse: range) -> Arena:
        return self.device.allocate(size)

    def bind(self, schedule: Schedule, arena: Arena, offsets: Mapping[str, int], bounds: Sizes) -> GpuProgram:
        return GpuProgram(self.device, schedule, arena, offsets, bounds)

    def load(self, schedule: Schedule, bounds: Sizes, names: Sequence[str]) -> Callable[[Sizes], Run]:
        return Borrowing(self.device, schedule, bounds, names).at

    def measure_limits(self, arena: Arena, weights: range, dtype: DType) -> Limits | None:
        return None if self.device.target.interpreted else limits.measure(self.device, arena, weights, dtype)
