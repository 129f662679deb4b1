"""A compiled graph that works on the caller's memory, at any sizes."""

from collections.abc import Sequence
from typing import NamedTuple

from castiron.backends import UNBOUNDED, Backend, Run
from castiron.ir.dims import Sizes, symbols
from castiron.ir.dtypes import DType
from castiron.ir.graph import Graph
from castiron.passes.plan import plan
from castiron.runtime.compile import compile_function


class Sized(NamedTuple):
    """`run` takes the addresses of the borrowed buffers, then those of `offsets` within a workspace."""

    run: Run
    offsets: Sequence[int]
    workspace_bytes: int


class Function:
    def __init__(self, graph: Graph, backend: Backend, dtype: DType) -> None:
        borrowed = {
            name: (*spec.shape, *spec.borrowed.strides) for name, spec in graph.buffers.items() if spec.borrowed
        }
        bounds = {dim: UNBOUNDED for extents in borrowed.values() for extent in extents for dim in symbols(extent)}
        self._schedule = compile_function(graph, backend, bounds, dtype)
        operands = dict.fromkeys(name for kernel in self._schedule.kernels for name in kernel.operands)
        self.borrowed, self._own = list(borrowed), [name for name in operands if name not in borrowed]
        self._at = backend.load(self._schedule, bounds, [*self.borrowed, *self._own])

    def at(self, sizes: Sizes) -> Sized:
        planned = plan(self._schedule, sizes)
        return Sized(
            self._at(sizes),
            [planned.buffers[name].offset or 0 for name in self._own],
            max(planned.total_bytes, bool(self._own)),
        )
