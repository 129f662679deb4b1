"""An export's routines in the order in which they run, as the tables that the driver walks."""

from collections.abc import Hashable, Iterable

from castiron.backends.cpu.frame import Routine
from castiron.backends.cpu.kernels import skeleton_for
from castiron.backends.cpu.kernels.pack import loading_routine
from castiron.backends.signature import Signature
from castiron.export.c.layout import Layout, Part
from castiron.ir.buffers import Role
from castiron.ir.dims import Dim
from castiron.ir.dtypes import F32
from castiron.ir.graph import STEP

FEED, REPACK = "feed", "repack"  # Segments, beside those of training.


class Launches:
    def __init__(self, layout: Layout) -> None:
        self.routines: dict[Routine, int] = {}  # Each distinct one, numbered.
        self.order: list[tuple[int, list[int]]] = []  # A routine's number, and the slots of its arguments.
        self.values: list[tuple[int, bool]] = []  # Of each slot at first, and whether that is an offset in the arena.
        self.segments: dict[str, range] = {}
        self._slots: dict[Hashable, int] = {}
        self._add_part(layout.generation, {STEP: FEED})
        if layout.training:
            self._add_part(layout.training, {})
            self._add_segment(REPACK, self._repacking(layout.generation, layout.training))

    def size_slot(self, part: Part, dim: Dim) -> int:
        return self._slot((part.start, dim), part.compiled.bounds[dim], False)

    def _slot(self, key: Hashable, value: int, is_offset: bool) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.values)
            self.values.append((value, is_offset))
        return self._slots[key]

    def _argument(self, part: Part, argument: str | Dim | int) -> int:
        if isinstance(argument, Dim):
            return self.size_slot(part, argument)
        value = (part.offsets[argument], True) if isinstance(argument, str) else (argument, False)
        return self._slot(value, *value)

    def _add_segment(self, name: str, launches: Iterable[tuple[Routine, list[int]]]) -> None:
        first = len(self.order)
        self.order += [(self.routines.setdefault(routine, len(self.routines)), slots) for routine, slots in launches]
        self.segments[name] = range(first, len(self.order))

    def _add_part(self, part: Part, renamed: dict[str, str]) -> None:
        schedule = part.compiled.schedule
        for dim in part.compiled.bounds:
            self.size_slot(part, dim)
        for segment, indices in schedule.segments().items():
            launches = []
            for kernel in (schedule.kernels[index] for index in indices):
                signature, arguments = Signature.of(kernel, schedule.graph.buffers)
                slots = [self._argument(part, each) for each in arguments]
                launches += [(Routine(phase, signature), slots) for phase in skeleton_for(kernel).phases]
            self._add_segment(renamed.get(segment, segment), launches)

    def _repacking(self, generation: Part, training: Part) -> Iterable[tuple[Routine, list[int]]]:
        """Loads generation's copies from the master weights, as Python would from a saved model."""
        for name, each in generation.compiled.plan.buffers.items():
            if each.spec.role is Role.WEIGHT and each.offset is not None and not each.alias_of:
                sizes = [self._argument(generation, size) for size in (*each.shape, each.shape[1])]
                slots = [self._argument(training, name), self._argument(generation, name), *sizes]
                yield loading_routine(F32, False, each.spec), slots
