"""Guard mode: runs one kernel at a time, and names the one that touches memory which is not its own."""

import numpy as np

from castiron import formats
from castiron.backends import Executable
from castiron.errors import CastironError
from castiron.ir.buffers import Role
from castiron.ir.dims import Sizes
from castiron.ir.dtypes import FLOATS, Array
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

    def __init__(self, compiled: Compiled, memory: Array, executable: Executable) -> None:
        self._compiled, self._memory, self._sizes = compiled, memory, dict(compiled.bounds)
        self._executable = executable
        plan = compiled.plan
        self._starts = {name: each.offset for name, each in plan.buffers.items() if each.offset is not None}
        self._watched = plan.regions["inputs"].start  # From here on, whole copies are compared.
        ends = [start + plan.buffers[name].bytes for name, start in self._starts.items() if start < self._watched]
        self._canaries = (np.array(ends, np.int64)[:, None] + np.arange(ALIGNMENT)).ravel()
        memory[:] = _POISON

    def store(self, name: str, values: Array, first_row: int) -> None:
        if np.isnan(formats.decode(values)).any():
            raise CastironError(f"The weight {name} holds NaN. Fetch the model again.")
        self._executable.store(name, values, first_row)
        self._check(f"Loading {name}", self._broken_canaries())

    def run(self, sizes: Sizes, kernels: range) -> None:
        self._sizes.update(sizes)
        for index in kernels:
            kernel = self._compiled.schedule.kernels[index]
            self._poison_dead(index)
            before = self._memory[self._watched :].copy()
            self._executable.run(sizes, range(index, index + 1))

            changed = before != self._memory[self._watched :]
            for name in kernel.writes + kernel.scratch:
                changed[self._span(name, self._watched)] = False
            who = f"Kernel {index} ({kernel.name})"
            self._check(who, np.flatnonzero(changed) + self._watched, index)
            self._check(who, self._broken_canaries())
            for name in kernel.writes:
                spec = self._compiled.plan.buffers[name].spec
                whole = spec.dtype in FLOATS and not (spec.alias_of and spec.role is Role.STATE)  # Unlike a cache.
                if whole and np.isnan(formats.decode(self._memory[self._span(name)].view(spec.dtype.item))).any():
                    raise GuardError(f"{who} left NaN in {name}: it skipped a part, or read bytes that are dead.")

    def _span(self, name: str, origin: int = 0) -> slice:
        start = self._starts[name] - origin
        return slice(max(start, 0), max(start + self._compiled.plan.buffers[name].spec.nbytes(self._sizes), 0))

    def _alive(self, index: int) -> list[str]:
        """The buffers that have their bytes while kernel `index` runs."""
        return [
            name
            for name, each in self._compiled.plan.buffers.items()
            if name in self._starts and each.alias_of is None
            if not each.spec.role.transient or (each.first_use or 0) <= index <= (each.last_use or 0)
        ]

    def _poison_dead(self, index: int) -> None:
        buffers, start = self._compiled.plan.buffers, self._compiled.plan.regions["transient"].start
        filled = [name for name in self._alive(index) if buffers[name].spec.role.transient]
        spans = [self._span(name) for name in filled if buffers[name].first_use != index]
        for span in sorted(spans, key=lambda span: span.start):
            self._memory[start : span.start] = _POISON
            start = span.stop
        self._memory[start:] = _POISON

    def _broken_canaries(self) -> Array:
        broken: Array = self._canaries[self._memory[self._canaries] != _POISON]
        return broken

    def _check(self, who: str, strays: Array, index: int = 0) -> None:
        if len(strays):
            offset = int(strays[0])
            start, name = max((self._starts[name], name) for name in self._alive(index) if self._starts[name] <= offset)
            where = "inside" if offset < self._span(name).stop else "past the end of"
            raise GuardError(f"{who} wrote {where} {name}, {offset - start:,} bytes from its start.")
