"""A schedule's kernels on a GPU, with no arena: each run brings its addresses and its stream."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from castiron.backends import Run
from castiron.backends.gpu.device import Call, Device, Matrix
from castiron.backends.gpu.frame import SITE, Described
from castiron.backends.gpu.instructions import HASTY
from castiron.backends.gpu.kernels.skeleton import OPEN_GRADES
from castiron.backends.gpu.launcher import Launcher
from castiron.backends.gpu.lowering import lower_kernels
from castiron.ir.dims import Sizes
from castiron.ir.schedule import Schedule

_LAUNCHING = threading.Lock()  # A loaded function has one place for its arguments.


class _Template(NamedTuple):
    call: Call
    holes: list[tuple[int, int]]  # The index of an argument, and of the address that it takes.

    def filled(self, addresses: Sequence[int]) -> Call:
        arguments = self.call.arguments.copy()
        for place, index in self.holes:
            old = arguments[place]
            arguments[place] = Matrix(addresses[index], *old[1:]) if isinstance(old, Matrix) else addresses[index]
        return Call(self.call.function, self.call.programs, arguments)


class Borrowing:
    """All the code that any sizes can need is compiled at once: that of each grade, and that of ragged sizes."""

    def __init__(self, device: Device, schedule: Schedule, bounds: Sizes, names: Sequence[str]) -> None:
        self._device, self._names, self._launcher = device, list(names), Launcher(device)
        self._kernels = lower_kernels(device.target, schedule, bounds)
        self._launcher.load(
            launch
            for size in (1, *OPEN_GRADES)
            for lowered in self._kernels
            for launch in lowered.skeleton.launches(dict.fromkeys(lowered.dims, size))
            if sum(launch.tasks)
        )

    def at(self, sizes: Sizes) -> Run:
        templates = list(self._templates(sizes))

        def run(addresses: Sequence[int], stream: int) -> None:
            with _LAUNCHING:
                self._device.launch([each.filled(addresses) for each in templates], stream)

        return run

    def _templates(self, sizes: Sizes) -> Iterator[_Template]:
        for lowered in self._kernels:
            own = {local: sizes[dim] for local, dim in lowered.dims.items()}
            values = {**own, **dict.fromkeys(lowered.buffers, 0), SITE: lowered.site, HASTY: 0}
            indices: dict[object, int] = {local: self._names.index(name) for local, name in lowered.buffers.items()}
            for launch in (each for each in lowered.skeleton.launches(own) if sum(each.tasks)):
                keys = (key.name if isinstance(key, Described) else key for key in self._launcher.keys(launch))
                holes = [(place, indices[key]) for place, key in enumerate(keys) if key in indices]
                yield _Template(self._launcher.call(launch, values), holes)
