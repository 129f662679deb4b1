"""Makes chosen buffers the graph's outputs, so that nothing fuses them away or reuses their bytes."""

from collections.abc import Iterable

from castiron.ir.buffers import Role
from castiron.ir.graph import Graph, Node


def keep(graph: Graph, names: Iterable[str]) -> Graph:
    """Whatever they do not need is dropped."""
    kept = set(map(graph.owner, names))
    needed, nodes = set(kept), list[Node]()
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(map(graph.owner, node.outputs)):
            needed.update(map(graph.owner, node.inputs + node.outputs))
            nodes.append(node)
    buffers = {
        name: spec._replace(role=Role.OUTPUT) if name in kept and spec.role is Role.ACTIVATION else spec
        for name, spec in graph.buffers.items()
        if graph.owner(name) in needed
    }
    return Graph(buffers, nodes[::-1])
