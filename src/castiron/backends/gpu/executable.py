"""A schedule's kernels, tied to an arena on a GPU."""

from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np

from castiron import formats
from castiron.backends import Arena
from castiron.backends.gpu.compiler import Routine
from castiron.backends.gpu.device import Call, Device
from castiron.backends.gpu.frame import SITE, TABLE, Code, Launch, pitch
from castiron.backends.gpu.kernels.convert import SOURCE, WEIGHT, conversion
from castiron.backends.gpu.lowering import lower_kernels
from castiron.backends.gpu.maths import HASTY
from castiron.backends.signature import Form
from castiron.ir.dims import Dim, Sizes
from castiron.ir.dtypes import Array
from castiron.ir.schedule import Schedule

_MOST_GRAPHS = 256
HASTES = {
    1: 2,
    64: 0,
    2**40: 0,
}  # With no more rows than this, kernels are so brief that each lets the next one start at once.

Values = Mapping[Hashable, int]  # What a routine's arguments stand for.


class Launcher:
    """Traces and loads each distinct piece of code once."""

    def __init__(self, device: Device) -> None:
        self._device, self._loaded = device, dict[Code, tuple[object, list[Hashable]]]()

    def load(self, launches: Iterable[Launch]) -> None:
        """All at once, so that they compile side by side."""
        new = dict.fromkeys(each.code for each in launches if each.code not in self._loaded)
        traced = [Routine.of(code, self._device.target) for code in new]
        functions = self._device.load([routine for routine, _ in traced]) if traced else []
        self._loaded.update(zip(new, zip(functions, (keys for _, keys in traced), strict=True), strict=True))

    def call(self, launch: Launch, values: Values) -> Call:
        function, keys = self._loaded[launch.code]
        own = {"tasks": launch.tasks, "number": launch.numbers}
        arguments = [own[key[0]][key[1]] if isinstance(key, tuple) else values[key] for key in keys]
        return Call(function, launch.programs(self._device.target), arguments)


class GpuProgram:
    """Sizes are arguments of the launches. The second time that kernels run with the same sizes, they become a graph."""

    def __init__(
        self, device: Device, schedule: Schedule, arena: Arena, offsets: Mapping[str, int], bounds: Sizes
    ) -> None:
        self._device, self._arena, self._specs, self._offsets = device, arena, schedule.graph.buffers, offsets
        self._launcher, self._sizes = Launcher(device), dict(bounds)
        self._kernels = lower_kernels(device.target, schedule, bounds)
        self._values: list[dict[Hashable, int]] = [
            {local: arena.address + offsets[name] for local, name in lowered.buffers.items()} | {SITE: lowered.site}
            for lowered in self._kernels
        ]
        self._tables: dict[tuple[int, Code], Arena] = {}
        self._dims: dict[range, list[Dim]] = {}
        self._graphs: dict[Hashable, Callable[[], None] | None] = {}  # The least recently used first.
        self._staging: tuple[int, Arena] | None = None

    def store(self, name: str, values: Array, first_row: int) -> None:
        spec, old = self._specs[name], formats.dtype_of(values)
        width = pitch(Form(spec.shape, spec.dtype, spec.layout)) if values.ndim > 1 else 1
        offset = self._offsets[name] + spec.dtype.nbytes(first_row * width)
        transposed = values.strides[-1] != values.itemsize
        if values.ndim == 1 or (old == spec.dtype and not transposed):
            self._arena.write(offset, formats.converted(values, spec.dtype))
            return
        if self._staging is None or self._staging[0] < values.nbytes:
            self._staging = values.nbytes, self._device.allocate(values.nbytes)
        self._staging[1].write(0, values.T if transposed else values)
        strides = (1, len(values)) if transposed else (values.shape[1], 1)
        launch = conversion(self._device.target, old, spec.dtype, values.shape, strides, width)
        self._launcher.load([launch])
        addresses: Values = {SOURCE: self._staging[1].address, WEIGHT: self._arena.address + offset, HASTY: 0}
        self._device.launch([self._launcher.call(launch, addresses)])

    def run(self, sizes: Sizes, kernels: range) -> None:
        self._sizes.update(sizes)
        self._staging = None
        if kernels not in self._dims:
            self._dims[kernels] = list({dim for index in kernels for dim in self._kernels[index].dims.values()})
        key = kernels, *(self._sizes[dim] for dim in self._dims[kernels])
        if key in self._graphs:
            graph = self._graphs.pop(key) or self._device.record(
                [call for each in self._calls(kernels) for call in each]
            )
            graph()
        else:
            graph = None
            self._device.launch(call for each in self._calls(kernels) for call in each)
        self._graphs[key] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def time(self, sizes: Sizes, kernels: range) -> list[float]:
        self._sizes.update(sizes)
        return self._device.time(list(self._calls(kernels)))

    def _calls(self, kernels: range) -> Iterable[list[Call]]:
        """Of each kernel. The device can start on the first while the rest are worked out."""
        sizes = {
            index: {local: self._sizes[dim] for local, dim in self._kernels[index].dims.items()} for index in kernels
        }
        keys = {index: (self._kernels[index].skeleton, *sizes[index].values()) for index in kernels}
        launches = {
            key: [each for each in key[0].launches(sizes[index]) if sum(each.tasks)]
            for key, index in {key: index for index, key in keys.items()}.items()
        }
        self._launcher.load(launch for each in launches.values() for launch in each)
        rows = [self._sizes[dim] for index in kernels for dim in self._kernels[index].rows]
        hasty = next(haste for most, haste in HASTES.items() if max(rows, default=2**40) <= most)

        def call(index: int, launch: Launch) -> Call:
            table = self._table(index, launch) if launch.table else 0
            return self._launcher.call(launch, self._values[index] | sizes[index] | {HASTY: hasty, TABLE: table})

        return ([call(index, launch) for launch in launches[keys[index]]] for index in kernels)

    def _table(self, index: int, launch: Launch) -> int:
        if (key := (index, launch.code)) not in self._tables:
            words = np.array([[self._values[index].get(each, each) for each in row] for row in launch.table], np.int64)
            self._tables[key] = self._device.allocate(words.nbytes)
            self._tables[key].write(0, words)
        return self._tables[key].address
