"""Where everything lies in an exported model's one arena."""

from dataclasses import dataclass
from typing import NamedTuple

from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.pack import right_layout
from castiron.ir.buffers import Role
from castiron.ir.graph import Graph
from castiron.passes.keep import keep
from castiron.runtime.compile import Compiled, schedule


class Part(NamedTuple):
    """A program, whose own buffers start at `start`."""

    compiled: Compiled
    start: int
    offsets: dict[str, int]

    @staticmethod
    def at(start: int, compiled: Compiled, lender: "Part | None" = None) -> "Part":
        return Part(compiled, start, compiled.offsets(start, lender.offsets if lender else {}))

    def region(self, name: str) -> range:
        span = self.compiled.plan.regions[name]
        return range(self.start + span.start, self.start + span.stop)


@dataclass(frozen=True)
class Layout:
    """Any plan for training comes first. Generation then reads its weights, or packed copies of those that train."""

    generation: Part
    training: Part | None = None

    @staticmethod
    def of(generation: Compiled, training: Compiled | None, isa: Isa) -> "Layout":
        graph, backend, bounds = keep(generation.graph, ["logits"]), generation.backend, generation.bounds
        if not training:
            return Layout(Part.at(0, schedule(graph, backend, bounds)))
        specs, lent = dict(graph.buffers), list[str]()
        for name in (name for name, spec in graph.buffers.items() if spec.role is Role.WEIGHT):
            own, master = (each.plan.buffers[name].spec for each in (generation, training))
            if (own.dtype, own.layout) == (master.dtype, master.layout):
                lent.append(name)
            else:
                specs[name] = own._replace(layout=right_layout(isa, own.dtype))
        first, second = Part.at(0, training), schedule(Graph(specs, graph.nodes), backend, bounds, lent=lent)
        return Layout(Part.at(training.plan.total_bytes, second, first), first)

    @property
    def total_bytes(self) -> int:
        return self.generation.region("transient").stop

    @property
    def stored(self) -> list[range]:
        """What the weights file holds."""
        if self.training:
            return [self.training.region("weights"), self.training.region("state")]
        return [self.generation.region("weights")]
