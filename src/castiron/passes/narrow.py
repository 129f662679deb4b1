"""Moves a selection of rows as early as it can go.

A prompt needs logits for its last token only, so whatever follows the last attention can skip the other rows.
"""

from castiron.ir.buffers import Role
from castiron.ir.graph import Graph, Node, Pattern
from castiron.primitives import Gather

_ROW_BY_ROW = (Pattern.ELEMENTWISE, Pattern.HEADWISE, Pattern.ROW, Pattern.PRODUCT)


def narrow(graph: Graph) -> Graph:
    for node in graph.nodes:
        if isinstance(node.op, Gather) and graph.buffers[node.inputs[0]].role is Role.ACTIVATION:
            return _hoist(graph, node)
    return graph


def _hoist(graph: Graph, gather: Node) -> Graph:
    """The gather's output stays, as an alias."""
    (source, indices), (selection,) = gather.inputs, gather.outputs
    all_rows, some_rows = graph.buffers[source].shape[0], graph.buffers[selection].shape[0]

    readers, narrowed = graph.readers(), {selection}
    for node in reversed(graph.nodes):
        users = [reader for name in node.outputs for reader in readers[name]]
        if node.op.pattern in _ROW_BY_ROW and users and all(user.outputs[0] in narrowed for user in users):
            narrowed.update(name for name in node.outputs if graph.buffers[name].role is Role.ACTIVATION)
    if source not in narrowed:
        return graph

    result = Graph(dict(graph.buffers))
    result.buffers[selection] = graph.buffers[selection]._replace(alias_of=source)
    for name, spec in graph.buffers.items():
        if graph.owner(name) in narrowed:
            result.buffers[name] = result.buffers[name]._replace(shape=(some_rows, *spec.shape[1:]))

    def selected(name: str) -> str:
        spec = result.buffers[name]
        if spec.shape[0] != all_rows:
            return name
        if f"{name}_selected" not in result.buffers:
            result.apply(Gather(), (spec, result.buffers[indices]), [f"{name}_selected"], spec.scope)
        return f"{name}_selected"

    for node in graph.nodes:
        if node is not gather:
            inputs = (source if name == selection else name for name in node.inputs)
            moved = node.outputs[0] in narrowed
            result.nodes.append(Node(node.op, tuple(map(selected, inputs) if moved else inputs), node.outputs))
    return result
