"""The NumPy back end: slow, plain, and the definition of what a graph computes."""

import ctypes
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from castiron import formats
from castiron.backends import Arena, Run
from castiron.backends.host import HostBackend, HostExecutable
from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Sizes, concrete
from castiron.ir.dtypes import INTEGERS, Array, DType
from castiron.ir.graph import Specs
from castiron.ir.schedule import Schedule


class ReferenceBackend(HostBackend):
    description, kind = "the NumPy reference", "reference"

    def chains(self, first: Specs, second: Specs) -> bool:
        return False

    def lower(self, schedule: Schedule, bounds: Sizes) -> Schedule:
        return schedule

    def measure_limits(self, arena: Arena, weights: range, dtype: DType) -> None:
        return None

    def bind(self, schedule: Schedule, arena: Arena, offsets: Mapping[str, int], bounds: Sizes) -> "Interpreter":
        return Interpreter(schedule, {name: arena.address + offset for name, offset in offsets.items()}, bounds, arena)

    def load(self, schedule: Schedule, bounds: Sizes, names: Sequence[str]) -> Callable[[Sizes], Run]:
        def at(sizes: Sizes) -> Run:
            def run(addresses: Sequence[int], stream: int) -> None:
                interpreter = Interpreter(schedule, dict(zip(names, addresses, strict=True)), sizes)
                interpreter.run(sizes, range(len(schedule.kernels)))

            return run

        return at


def _bytes_at(address: int, count: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))


def _view(spec: BufferSpec, address: int, sizes: Sizes) -> Array:
    if not spec.shape:
        return np.array(address)
    if not spec.borrowed:
        return spec.view(_bytes_at(address, spec.nbytes(sizes)), 0, sizes)
    first = _bytes_at(address, 8).view(spec.dtype.item)
    strides = [stride * first.itemsize for stride in concrete(spec.borrowed.strides, sizes)]
    return np.lib.stride_tricks.as_strided(first, concrete(spec.shape, sizes), strides)


class Interpreter(HostExecutable):
    """Keeps every planned buffer in its place, so that it tests the plan too."""

    def __init__(self, schedule: Schedule, addresses: Mapping[str, int], sizes: Sizes, owner: object = None) -> None:
        self._kernels, self._specs = schedule.kernels, schedule.graph.buffers
        self._addresses, self._sizes, self._owner = addresses, dict(sizes), owner

    def _view(self, name: str) -> Array:
        return _view(self._specs[name], self._addresses[name], self._sizes)

    def _read(self, name: str) -> Array:
        return self._view(name) if self._specs[name].dtype in INTEGERS else formats.decode(self._view(name))

    def store(self, name: str, values: Array, first_row: int) -> None:
        self._view(name)[first_row : first_row + len(values)] = formats.converted(values, self._specs[name].dtype)

    def run(self, sizes: Sizes, kernels: range) -> None:
        self._sizes.update(sizes)
        for kernel in self._kernels[kernels.start : kernels.stop]:
            values = {name: self._read(name) for name in kernel.reads}
            with np.errstate(invalid="ignore"):  # Unused cache slots may hold anything.
                for node in kernel.nodes:
                    results = node.op.at(self._sizes).compute(*map(values.__getitem__, node.inputs))
                    for spec, result in zip(map(self._specs.__getitem__, node.outputs), results, strict=True):
                        values[spec.name] = result if spec.dtype in INTEGERS else formats.rounded(result, spec.dtype)
                for name in kernel.writes:
                    self._view(name)[...] = formats.encode(values[name], self._specs[name].dtype)
