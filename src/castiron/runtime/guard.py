"""Guard mode: runs one kernel at a time, and names the one that touches memory which is not its own."""

import numpy as np

from castiron import formats
from castiron.backends import Arena, Executable
from castiron.errors import CastironError
from castiron.ir.buffers import Role
from castiron.ir.dims import Sizes
from castiron.ir.dtypes import FLOATS, Array
from castiron.ir.graph import Pattern
from castiron.passes.plan import ALIGNMENT
from castiron.runtime.compile import Compiled

_POISON = 0xFF  # NaN in every float type, and -1 as an index.


class GuardError(Exception):
    """A kernel's fault, never the user's."""


class Guard:
    """Every byte that holds no live value is poison: the canaries after each buffer, dead buffers, unused cache.

    A stray write shows as a change to a canary, or to any input, output or transient byte outside what the kernel
    may write at this step's sizes. A stray read shows as NaN in what it wrote.
    """

    def __init__(self, compiled: Compiled, arena: Arena, inputs: Array, executable: Executable) -> None:
        self._compiled, self._arena, self._sizes, self._executable = compiled, arena, dict(compiled.bounds), executable
        plan, graph = compiled.plan, compiled.schedule.graph
        self._starts = {name: each.offset for name, each in plan.buffers.items() if each.offset is not None}
        self._watched = range(plan.regions["inputs"].start, plan.total_bytes)  # Whole copies of this are compared.
        self._canaries = {
            start + plan.buffers[name].bytes for name, start in self._starts.items() if start < self._watched.start
        }
        self._caches = {graph.owner(node.outputs[0]) for node in graph.nodes if node.op.pattern is Pattern.SCATTER}
        self._fill(range(plan.total_bytes))
        inputs[:] = _POISON
        for name in self._starts:
            if plan.buffers[name].spec.role is Role.STATE and graph.owner(name) not in self._caches:
                self._fill(self._span(name), 0)

    def store(self, name: str, values: Array, first_row: int) -> None:
        if np.isnan(formats.decode(values)).any():
            raise CastironError(f"The weight {name} holds NaN. Fetch the model again.")
        self._executable.store(name, values, first_row)
        self._check(f"Loading {name}", self._broken_canaries())

    def run(self, sizes: Sizes, kernels: range) -> None:
        self.time(sizes, kernels)

    def time(self, sizes: Sizes, kernels: range) -> list[float]:
        self._sizes.update(sizes)
        return [self._run_one(index) for index in kernels]

    def _run_one(self, index: int) -> float:
        schedule, origin = self._compiled.schedule, self._watched.start
        kernel = schedule.kernels[index]
        self._poison_dead(index)
        before = self._arena.read(self._watched).copy()
        (seconds,) = self._executable.time(self._sizes, range(index, index + 1))

        changed = before != self._arena.read(self._watched)
        for span in map(self._span, kernel.writes + kernel.scratch):
            changed[max(span.start - origin, 0) : max(span.stop - origin, 0)] = False
        who = f"Kernel {index} ({kernel.name})"
        self._check(who, np.flatnonzero(changed) + origin, index)
        self._check(who, self._broken_canaries())
        for name in kernel.writes:
            dtype = schedule.graph.buffers[name].dtype
            whole = dtype in FLOATS and schedule.graph.owner(name) not in self._caches
            if whole and np.isnan(formats.decode(self._arena.read(self._span(name)).view(dtype.item))).any():
                raise GuardError(f"{who} left NaN in {name}: it skipped a part, or read bytes that are dead.")
        return seconds

    def _span(self, name: str) -> range:
        start = self._starts[name]
        return range(start, start + self._compiled.plan.buffers[name].spec.nbytes(self._sizes))

    def _fill(self, span: range, byte: int = _POISON) -> None:
        self._arena.write(span.start, np.broadcast_to(np.uint8(byte), len(span)))

    def _alive(self, index: int) -> list[str]:
        """The buffers that have their bytes while kernel `index` runs."""
        return [
            name
            for name, each in self._compiled.plan.buffers.items()
            if name in self._starts and each.alias_of is None
            if not each.spec.role.transient or (each.first_use or 0) <= index <= (each.last_use or 0)
        ]

    def _poison_dead(self, index: int) -> None:
        buffers, transient = self._compiled.plan.buffers, self._compiled.plan.regions["transient"]
        filled = [name for name in self._alive(index) if buffers[name].spec.role.transient]
        spans, start = [self._span(name) for name in filled if buffers[name].first_use != index], transient.start
        for span in sorted(spans, key=lambda span: span.start):
            self._fill(range(start, span.start))
            start = span.stop
        self._fill(range(start, transient.stop))

    def _broken_canaries(self) -> Array:
        found = {start: self._arena.read(range(start, start + ALIGNMENT)) for start in self._canaries}
        return np.array([start + (each != _POISON).argmax() for start, each in found.items() if each.min() < _POISON])

    def _check(self, who: str, strays: Array, index: int = 0) -> None:
        if len(strays):
            offset = int(strays[0])
            start, name = max((self._starts[name], name) for name in self._alive(index) if self._starts[name] <= offset)
            where = "inside" if offset < self._span(name).stop else "past the end of"
            raise GuardError(f"{who} wrote {where} {name}, {offset - start:,} bytes from its start.")
