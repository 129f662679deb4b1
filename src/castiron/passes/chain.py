"""Joins two layers of products into one kernel, so that the hidden matrix between them stays out of memory."""

from collections.abc import Callable

from castiron.ir.graph import Graph, Node, Pattern, Specs
from castiron.ir.schedule import Kernel, Schedule
from castiron.primitives import DropoutMask, Matmul, Pack

Judge = Callable[[Specs, Specs], bool]  # Whether that is faster, given each layer's weights as [columns, depth].


def chain(schedule: Schedule, wins: Judge) -> Schedule:
    graph, readers, kernels = schedule.graph, schedule.graph.readers(), list[Kernel]()
    for kernel in schedule.kernels:
        first = _feeder(kernels, kernel)
        if first and _fit(graph, first, kernel) and wins(_weights(graph, first), _weights(graph, kernel)):
            kernels.remove(first)
            kernel = Kernel.of(graph, readers, first.nodes + kernel.nodes)._replace(chained=len(first.nodes))
        kernels.append(kernel)
    return Schedule(graph, kernels)


def _feeder(earlier: list[Kernel], second: Kernel) -> Kernel | None:
    """The last kernel, past any that only make packed weights or masks."""
    read: set[str] = set()
    for kernel in reversed(earlier):
        if not isinstance(kernel.nodes[0].op, Pack | DropoutMask):
            return kernel if read.isdisjoint(kernel.writes) else None
        read.update(kernel.reads)
    return None


def _products(kernel: Kernel) -> list[Node]:
    return [node for node in kernel.nodes if isinstance(node.op, Matmul)]


def _weights(graph: Graph, kernel: Kernel) -> Specs:
    return graph.specs(node.inputs[1] for node in _products(kernel))


def _fit(graph: Graph, first: Kernel, second: Kernel) -> bool:
    def is_layer(kernel: Kernel) -> bool:
        """Plain products of one input and one width, then element-wise work."""
        products = _products(kernel)
        kinds = {(node.op, node.inputs[0], graph.buffers[node.outputs[0]].shape) for node in products}
        if kernel.chained or [op for op, *_ in kinds] != [Matmul()]:
            return False
        following = kernel.nodes[kernel.nodes.index(products[0]) + len(products) :]
        return all(node.op.pattern is Pattern.ELEMENTWISE and not node.op.updates for node in following)

    if not (is_layer(first) and is_layer(second) and first.nodes[0].segment == second.nodes[0].segment):
        return False
    made = {name for node in first.nodes for name in node.outputs}
    passed = [name for node in second.nodes for name in node.inputs if name in made]
    return isinstance(second.nodes[0].op, Matmul) and passed == [node.inputs[0] for node in _products(second)]
