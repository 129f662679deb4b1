"""Lets backward compute forward's values again instead of keeping them."""

from castiron.ir.graph import Graph, Node, Pattern

_CHEAP = (Pattern.ELEMENTWISE, Pattern.ROW)


def recompute(graph: Graph, whole_layers: bool) -> Graph:
    """Row-wise work on values that are kept anyway is always redone. With `whole_layers`, only each layer's input
    is kept, at the price of most of another forward pass."""
    forward = [node for node in graph.nodes if not node.backward and graph.buffers[node.outputs[0]].role.transient]
    wanted = {name for node in graph.nodes if node.backward for name in node.inputs}

    def layer(name: str) -> int | None:
        return graph.buffers[name].layer

    borders = {name for node in forward for name in node.inputs if layer(name) != layer(node.outputs[0])}
    redone: dict[str, Node] = {}
    lost: set[str] = set()  # Neither kept nor to be had again.
    for node in forward:
        if whole_layers and layer(node.outputs[0]) is not None:
            repeatable = borders.isdisjoint(node.outputs)
        else:
            repeatable = node.op.pattern in _CHEAP and lost.isdisjoint(node.inputs)
        if repeatable:
            redone.update(dict.fromkeys(node.outputs, node))
        else:
            lost.update(name for name in node.outputs if name not in wanted)

    result, renamed = Graph(dict(graph.buffers)), dict[str, str]()

    def again(name: str) -> str:
        if name in redone and name not in renamed:
            for each in redone[name].inputs:
                again(each)
            result.repeat(redone[name]._replace(backward=True), graph.buffers, ".again", renamed)
        return renamed.get(name, name)

    for node in graph.nodes:
        result.nodes.append(node._replace(inputs=tuple(map(again, node.inputs))) if node.backward else node)
    return result
