"""A schedule's kernels, tied to an arena on a GPU."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import chain

import numpy as np

from castiron import formats
from castiron.backends import Arena
from castiron.backends.gpu.device import Call, Device
from castiron.backends.gpu.frame import SITE, TABLE, Code, Launch, pitch
from castiron.backends.gpu.instructions import HASTY
from castiron.backends.gpu.kernels.convert import SOURCE, WEIGHT, conversion
from castiron.backends.gpu.launcher import Launcher, Values
from castiron.backends.gpu.lowering import lower_kernels
from castiron.backends.signature import Form
from castiron.ir.dims import Dim, Sizes
from castiron.ir.dtypes import Array
from castiron.ir.schedule import Schedule

_MOST_GRAPHS = 256


class GpuProgram:
    """Sizes are arguments of the launches. Kernels that run with the same sizes again become a graph."""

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
        if values.ndim == 1 or (old == spec.dtype and old.block == 1 and not transposed):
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
        key, graph = (kernels, *(self._sizes[dim] for dim in self._dims[kernels])), None
        if key in self._graphs:
            graph = self._graphs.pop(key) or self._device.record(chain.from_iterable(self._calls(kernels)))
            graph()
        else:
            self._device.launch(chain.from_iterable(self._calls(kernels)))
        self._graphs[key] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def time(self, sizes: Sizes, kernels: range) -> list[float]:
        self._sizes.update(sizes)
        return self._device.time(list(self._calls(kernels)))

    def _calls(self, kernels: range) -> Iterator[list[Call]]:
        """Of each kernel. The device can start on the first while the rest are worked out."""
        shared: dict[Hashable, list[Launch]] = {}  # Layers have the same ones.
        plans, rows = [], set[int]()
        for index in kernels:
            lowered = self._kernels[index]
            sizes = {local: self._sizes[dim] for local, dim in lowered.dims.items()}
            if (key := (lowered.skeleton, *sizes.values())) not in shared:
                shared[key] = [each for each in lowered.skeleton.launches(sizes) if sum(each.tasks)]
            plans.append((index, sizes, shared[key]))
            rows.update(self._sizes[dim] for dim in lowered.rows)
        self._launcher.load(chain.from_iterable(shared.values()))
        # Kernels for a single row are brief and small. Larger ones that start early crowd onto few processors.
        hasty = int(rows == {1})
        for index, sizes, launches in plans:
            values = self._values[index] | sizes | {HASTY: hasty}
            yield [
                self._launcher.call(each, values | {TABLE: self._table(index, each)} if each.table else values)
                for each in launches
            ]

    def _table(self, index: int, launch: Launch) -> int:
        if (key := (index, launch.code)) not in self._tables:
            words = np.array([[self._values[index].get(each, each) for each in row] for row in launch.table], np.int64)
            self._tables[key] = self._device.allocate(words.nbytes)
            self._tables[key].write(0, words)
        return self._tables[key].address
