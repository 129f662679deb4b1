"""The only place that orders the passes."""

from collections.abc import Collection
from dataclasses import dataclass

from castiron.backends import Backend
from castiron.ir.dims import Sizes
from castiron.ir.graph import Graph
from castiron.ir.schedule import Schedule
from castiron.ir.verify import verify
from castiron.passes.fuse import fuse
from castiron.passes.narrow import narrow
from castiron.passes.plan import ALIGNMENT, Plan, plan


@dataclass(frozen=True)
class Compiled:
    """Everything about a program that can be known without memory or weights."""

    backend: Backend
    schedule: Schedule
    plan: Plan
    bounds: Sizes
    guarded: bool


def compile(
    graph: Graph, backend: Backend, bounds: Sizes, *, guard: bool = False, layer_names: Collection[str] = ()
) -> Compiled:
    graph = narrow(graph)
    verify(graph)
    schedule = backend.lower(fuse(graph))
    return Compiled(backend, schedule, plan(schedule, bounds, ALIGNMENT * guard, layer_names), bounds, guard)
