"""The NumPy back end: slow, plain, and the definition of what a graph computes."""

from collections.abc import Mapping

import numpy as np

from castiron import formats
from castiron.backends import Arena
from castiron.backends.host import HostBackend, HostExecutable
from castiron.ir.dims import Sizes
from castiron.ir.dtypes import Array, DType
from castiron.ir.schedule import Schedule


class ReferenceBackend(HostBackend):
    description = "the NumPy reference"

    def lower(self, schedule: Schedule, bounds: Sizes) -> Schedule:
        return schedule

    def measure_limits(self, arena: Arena, weights: range, dtype: DType) -> None:
        return None

    def bind(self, schedule: Schedule, arena: Arena, offsets: Mapping[str, int], bounds: Sizes) -> "Interpreter":
        return Interpreter(schedule, arena, offsets, bounds)


class Interpreter(HostExecutable):
    """Keeps every planned buffer in the arena, so that it tests the plan too."""

    def __init__(self, schedule: Schedule, arena: Arena, offsets: Mapping[str, int], bounds: Sizes) -> None:
        self._kernels, self._specs = schedule.kernels, schedule.graph.buffers
        self._arena, self._offsets, self._sizes = arena, offsets, dict(bounds)

    def _view(self, name: str) -> Array:
        spec, start = self._specs[name], self._offsets[name]
        return spec.view(self._arena.read(range(start, start + spec.nbytes(self._sizes))), 0, self._sizes)

    def store(self, name: str, values: Array, first_row: int) -> None:
        self._view(name)[first_row : first_row + len(values)] = formats.encode(
            formats.decode(values), self._specs[name].dtype
        )

    def run(self, sizes: Sizes, kernels: range) -> None:
        self._sizes.update(sizes)
        for kernel in self._kernels[kernels.start : kernels.stop]:
            values = {name: formats.decode(self._view(name)) for name in kernel.reads}
            with np.errstate(invalid="ignore"):  # Unused cache slots may hold anything.
                for node in kernel.nodes:
                    for name, result in zip(
                        node.outputs, node.op.compute(*map(values.__getitem__, node.inputs)), strict=True
                    ):
                        values[name] = formats.rounded(result, self._specs[name].dtype)
                for name in kernel.writes:
                    view = self._view(name)
                    view[...] = formats.encode(values[name], self._specs[name].dtype)
