"""A schedule's kernels on a GPU, with no arena: each run brings its addresses and its stream."""

from collections.abc import Iterator, Sequence

from castiron.backends import Run
from castiron.backends.gpu.device import Call, Device, Holes
from castiron.backends.gpu.frame import SITE, Described
from castiron.backends.gpu.instructions import HASTY
from castiron.backends.gpu.kernels.skeleton import OPEN_GRADES
from castiron.backends.gpu.launcher import Launcher
from castiron.backends.gpu.lowering import lower_kernels
from castiron.ir.dims import Sizes
from castiron.ir.schedule import Schedule

_PLACEHOLDER = 1 << 20  # An address at which a tensor descriptor can be made.


class Borrowing:
    """All the code that any sizes can need is compiled at once: that of one row, of ragged sizes and of each grade."""

    def __init__(self, device: Device, schedule: Schedule, bounds: Sizes, names: Sequence[str]) -> None:
        self._device, self._names, self._launcher = device, list(names), Launcher(device)
        self._kernels = lower_kernels(device.target, schedule, bounds)
        self._launcher.load(
            launch
            for size in (1, 3, *OPEN_GRADES)
            for lowered in self._kernels
            for launch in lowered.skeleton.launches(dict.fromkeys(lowered.dims, size))
            if launch.tasks
        )

    def at(self, sizes: Sizes) -> Run:
        return self._device.template(list(self._calls(sizes)))

    def _calls(self, sizes: Sizes) -> Iterator[tuple[Call, Holes]]:
        for lowered in self._kernels:
            own = {local: sizes[dim] for local, dim in lowered.dims.items()}
            values = {**own, **dict.fromkeys(lowered.buffers, _PLACEHOLDER), SITE: lowered.site, HASTY: 0}
            indices: dict[object, int] = {local: self._names.index(name) for local, name in lowered.buffers.items()}
            for launch in (each for each in lowered.skeleton.launches(own) if sum(each.tasks)):
                keys = (key.name if isinstance(key, Described) else key for key in self._launcher.keys(launch))
                holes = {place: indices[key] for place, key in enumerate(keys) if key in indices}
                yield self._launcher.call(launch, values), holes
