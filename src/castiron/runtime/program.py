"""A compiled graph with its memory."""

from castiron.ir.dims import Sizes
from castiron.ir.dtypes import Array
from castiron.ir.graph import STEP
from castiron.runtime.arena import Arena
from castiron.runtime.compile import Compiled
from castiron.runtime.guard import Guard


class Program:
    """Write the inputs, `run`, and read the outputs. One thread at a time may use it."""

    def __init__(self, compiled: Compiled) -> None:
        self.compiled, self.arena = compiled, Arena(compiled.plan)
        self.memory = self.arena.memory
        self._offsets = {name: each.offset for name, each in compiled.plan.buffers.items() if each.offset is not None}
        self._segments = compiled.schedule.segments()
        self.executable = compiled.backend.bind(compiled.schedule, self.memory, self._offsets, compiled.bounds)
        if compiled.guarded:
            self.executable = Guard(compiled, self.memory, self.executable)

    def __getitem__(self, name: str) -> Array:
        """A row-major buffer, at its largest."""
        return self.compiled.plan.buffers[name].spec.view(self.memory, self._offsets[name], self.compiled.bounds)

    def run(self, sizes: Sizes, segment: str = STEP) -> None:
        for dim, size in sizes.items():
            if not 0 <= size <= self.compiled.bounds[dim]:
                raise ValueError(f"{dim} is {size}, and the plan allows {self.compiled.bounds[dim]}")
        self.executable.run(sizes, self._segments[segment])
