"""Derives the backward graph from the primitives' gradient rules."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping

from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.formula import trace
from castiron.ir.functions import add, zero
from castiron.ir.graph import Graph, Node, Primitive, Specs
from castiron.primitives import Map

ZERO = "zero"  # The segment that clears the gradients. Each run of the step's own segment then adds to them.


def gradient_name(weight: str) -> str:
    return f"{weight}.grad"


def backward(
    forward: Graph, trained: Collection[str], losses: Collection[str], scale: str
) -> tuple[Graph, dict[str, str]]:
    """Differentiate `scale` times the sum of `losses`. Also gives the last name of each trained weight's gradient.

    A node is reversed as soon as all its readers have been. So with several losses, what only one of them needs
    is gone before the next one starts.
    """
    walk = _Walk(forward, trained)
    walk.clear(forward.specs(trained))
    makers = {node.outputs[0]: index for index, node in enumerate(forward.nodes) if walk.wants_name(node.outputs[0])}
    unreversed = Counter(name for index in makers.values() for name in forward.nodes[index].inputs)
    for index, node in enumerate(forward.nodes):
        walk.graph.nodes.append(node)
        if node.outputs[0] not in losses:
            continue
        walk.gradients[node.outputs[0]], ready = forward.buffers[scale], [-index]
        while ready:
            latest = forward.nodes[-heapq.heappop(ready)]
            walk.reverse(latest)
            for name in latest.inputs:
                unreversed[name] -= 1
                if name in makers and not unreversed[name]:
                    heapq.heappush(ready, -makers[name])
    return walk.graph, {name: walk.gradients[name].name for name in trained}


def pull_back(forward: Graph, wanted: Collection[str], incoming: Mapping[str, BufferSpec]) -> tuple[Graph, list[str]]:
    """Only the nodes from `incoming`, some outputs' gradients, to those of `wanted`, whose names it also gives."""
    walk = _Walk(forward, wanted)
    walk.graph.declare(incoming.values())
    walk.gradients.update(incoming)
    for node in reversed(forward.nodes):
        if walk.wants_name(node.outputs[0]) and node.outputs[0] in walk.gradients:
            walk.reverse(node)
    return walk.graph, [walk.gradients[name].name for name in wanted]


class _Walk:
    """The `Backward` that rules are given. Tied weights sum by themselves, as gradients go by a buffer's owner."""

    def __init__(self, forward: Graph, trained: Collection[str]) -> None:
        self.graph, self.gradients = Graph(dict(forward.buffers)), dict[str, BufferSpec]()
        self._wanted, self._names = set(trained), Counter[str]()
        for node in forward.nodes:
            if any(map(self.wants_name, node.inputs)):
                self._wanted.add(node.outputs[0])

    def clear(self, weights: Specs) -> None:
        for weight in weights:
            total = BufferSpec(gradient_name(weight.name), Role.GRAD, weight.shape, scope=weight.scope)
            self.graph.declare([total])
            clear = Map(trace(zero, 1), in_place=True)
            (self.gradients[weight.name],) = self.graph.apply(
                clear, [total], [f"{total.name}0"], total.scope, segment=ZERO
            )

    def reverse(self, node: Node) -> None:
        self._subject = self.graph.buffers[node.outputs[0]]
        inputs, outputs = self.graph.specs(node.inputs), self.graph.specs(node.outputs)
        node.op.gradient(self, inputs, outputs, self.gradients.pop(self._subject.name))

    def wants_name(self, name: str) -> bool:
        return self.graph.owner(name) in self._wanted

    def wants(self, buffer: BufferSpec) -> bool:
        return self.wants_name(buffer.name)

    def reaching(self, output: BufferSpec) -> BufferSpec | None:
        return self.gradients.pop(output.name, None)

    def apply(self, op: Primitive, *inputs: BufferSpec) -> list[BufferSpec]:
        return self._emit(self._subject, "back", op, *inputs)

    def add(self, buffer: BufferSpec, gradient: BufferSpec) -> None:
        owner = self.graph.owner(buffer.name)
        if (total := self.gradients.get(owner)) is not None:
            op = Map(trace(add, 2), in_place=total.role is Role.GRAD)
            (gradient,) = self._emit(self.graph.buffers[owner], "grad", op, total, gradient)
        self.gradients[owner] = gradient

    def update(self, buffer: BufferSpec, op: Primitive, *inputs: BufferSpec) -> None:
        owner = self.graph.buffers[self.graph.owner(buffer.name)]
        total = self.gradients.get(owner.name)
        if total is None:
            (total,) = self._emit(owner, "grad", Map(trace(zero, 1)), owner)
        (self.gradients[owner.name],) = self._emit(owner, "grad", op, total, *inputs)

    def _emit(self, subject: BufferSpec, kind: str, op: Primitive, *inputs: BufferSpec) -> list[BufferSpec]:
        names = []
        for _ in op.infer(*inputs):
            stem = f"{subject.name}.{kind}"
            self._names[stem] += 1
            names.append(f"{stem}{self._names[stem]}")
        return self.graph.apply(op, inputs, names, subject.scope, backward=True)
