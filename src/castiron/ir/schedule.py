"""A graph cut into kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from castiron.ir.graph import Graph, Node, Readers


class Kernel(NamedTuple):
    """Nodes that run as one. Only what it reads and writes needs memory."""

    nodes: tuple[Node, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    scratch: tuple[str, ...] = ()  # Added by the back end.
    chained: int = 0  # If set, the nodes from here on are a second layer, whose products read what the first makes.

    @staticmethod
    def of(graph: Graph, readers: Readers, nodes: Sequence[Node]) -> "Kernel":
        made = dict.fromkeys(name for node in nodes for name in node.outputs)
        reads = dict.fromkeys(name for node in nodes for name in node.inputs if name not in made)
        writes = [
            name
            for name, spec in zip(made, graph.specs(made), strict=True)
            if not spec.role.transient or spec.alias_of or any(user.outputs[0] not in made for user in readers[name])
        ]
        return Kernel(tuple(nodes), tuple(reads), tuple(writes))

    @property
    def name(self) -> str:
        return (self.writes or self.absorbed)[0]

    @property
    def absorbed(self) -> list[str]:
        return [name for node in self.nodes for name in node.outputs if name not in self.writes]

    @property
    def operands(self) -> tuple[str, ...]:
        return self.reads + self.writes + self.scratch


@dataclass
class Schedule:
    graph: Graph
    kernels: list[Kernel]

    def segments(self) -> dict[str, range]:
        """Each segment's kernels."""
        found: dict[str, range] = {}
        for index, kernel in enumerate(self.kernels):
            segment = kernel.nodes[0].segment
            found[segment] = range(found.get(segment, [index])[0], index + 1)
        return found
