"""A compiled graph with its memory."""

from collections.abc import Callable

import numpy as np

from castiron.ir.dims import Sizes
from castiron.ir.dtypes import Array
from castiron.ir.graph import STEP
from castiron.runtime.compile import Compiled
from castiron.runtime.fit import check_fit
from castiron.runtime.guard import Guard


class Program:
    """Fill the inputs, `run`, and read the outputs. One thread at a time may use it."""

    def __init__(self, compiled: Compiled, lender: "Program | None" = None) -> None:
        """It reads the weights that its plan lacks from the lender's arena."""
        check_fit(compiled)
        plan, backend = compiled.plan, compiled.backend
        cache = range(0) if plan.regions["gradients"] else plan.regions["state"]  # An optimiser uses all of its state.
        self.compiled, self.arena = compiled, backend.allocate(plan.total_bytes, cache)
        lent = lender.compiled.offsets(lender.arena.address - self.arena.address, {}) if lender else {}
        self._offsets, self._lender = compiled.offsets(0, lent), lender
        self._segments, self._inputs = compiled.schedule.segments(), self.arena.window(plan.regions["inputs"])
        self.executable = backend.bind(compiled.schedule, self.arena, self._offsets, compiled.bounds)
        if compiled.guarded:
            self.executable = Guard(compiled, self.arena, self._inputs, self.executable)

    def input(self, name: str) -> Array:
        """At its largest, for the host to fill. It keeps its values from run to run."""
        plan = self.compiled.plan
        offset = self._offsets[name] - plan.regions["inputs"].start
        return plan.buffers[name].spec.view(self._inputs, offset, self.compiled.bounds)

    def write(self, name: str, values: Array, first_row: int = 0) -> None:
        """Rows of a row-major buffer that is no input."""
        rows = np.asarray(values, self.compiled.plan.buffers[name].spec.dtype.item)
        self.arena.write(self._span(name, first_row).stop, rows)

    def read(self, name: str, rows: int | None = None) -> Array:
        """A row-major buffer, or its first rows. The next run may change the result."""
        return self._shaped(name, self.arena.read(self._span(name, rows)))

    def read_bytes(self, name: str) -> Array:
        return self.arena.read(self._span(name, None))

    def read_later(self, rows: int, *names: str) -> Callable[[], list[Array]]:
        """The same for neighbouring buffers, as the runs so far will leave them, without waiting for those yet."""
        spans = [self._span(name, rows) for name in names]
        start = min(span.start for span in spans)
        take = self.arena.read_later(range(start, max(span.stop for span in spans)))

        def arrays() -> list[Array]:
            data = take()
            return [
                self._shaped(name, data[span.start - start : span.stop - start])
                for name, span in zip(names, spans, strict=True)
            ]

        return arrays

    def _span(self, name: str, rows: int | None) -> range:
        placement, start = self.compiled.plan.buffers[name], self._offsets[name]
        return range(start, start + (placement.bytes if rows is None else placement.bytes // placement.shape[0] * rows))

    def _shaped(self, name: str, data: Array) -> Array:
        placement = self.compiled.plan.buffers[name]
        return data.view(placement.spec.dtype.item).reshape(-1, *placement.shape[1:])

    def run(self, sizes: Sizes, segment: str = STEP) -> None:
        self.run_kernels(sizes, self._segments[segment])

    def run_kernels(self, sizes: Sizes, kernels: range) -> None:
        for dim, size in sizes.items():
            if not 0 <= size <= self.compiled.bounds[dim]:
                raise ValueError(f"{dim} is {size}, and the plan allows {self.compiled.bounds[dim]}")
        self.arena.send()
        self.executable.run(sizes, kernels)
