"""Chooses the activations that are held in bf16.

A buffer's type rounds its value even where fusion keeps it out of memory, so no later pass can change a result.
"""

from castiron.ir.buffers import Role
from castiron.ir.dtypes import BF16, F16, F32, DType
from castiron.ir.graph import Graph, Pattern
from castiron.primitives import CrossEntropy, Map, Matmul, NormalizeGradient


def lower_precision(graph: Graph, saved_too: bool = False, tiled: bool = False) -> Graph:
    """Round what every reader would round anyway, and with `saved_too`, what forward keeps for backward.

    A `tiled` device multiplies with any weights but f32 in 16 bits.
    """
    read, wide, exact, saved = set[str](), set[str](), set[str](), set[str]()
    for node in graph.nodes:
        rounded = node.op.rounded_inputs(*graph.specs(node.inputs))
        if tiled and isinstance(node.op, Matmul) and graph.buffers[node.inputs[1]].dtype != F32:
            rounded = [0]
        read.update(node.inputs)
        wide.update(name for index, name in enumerate(node.inputs) if index not in rounded)
        exact.update(node.inputs[index] for index in (*node.op.exact_inputs, *node.op.updates))
        if node.backward and saved_too:
            saved.update(node.inputs)

    chosen = set()
    for node in graph.nodes:
        # A norm's result is not saved in the end: backward computes it again.
        keeps = not node.backward and node.op.pattern is not Pattern.ROW
        for spec in graph.specs(node.outputs):
            free = (spec.role, spec.dtype, len(spec.shape), spec.alias_of) == (Role.ACTIVATION, F32, 2, None)
            worthwhile = spec.name not in wide or (keeps and spec.name in saved)
            if free and worthwhile and spec.name in read and spec.name not in exact:
                chosen.add(spec.name)
    buffers = {
        name: spec._replace(dtype=BF16) if graph.owner(name) in chosen else spec for name, spec in graph.buffers.items()
    }
    return Graph(buffers, graph.nodes)


def round_factors(graph: Graph, dtype: DType) -> Graph:
    """Whatever is computed and then multiplied is held in `dtype`."""
    factors = graph.specs(name for node in graph.nodes if isinstance(node.op, Matmul) for name in node.inputs)
    rounded = {spec.name: spec._replace(dtype=dtype) for spec in factors if spec.role is Role.ACTIVATION}
    return Graph(graph.buffers | rounded, graph.nodes)


def lower_for_tiles(graph: Graph) -> Graph:
    """More roundings in bf16 training, for a device that is short of bandwidth. PyTorch's autocast makes them too.

    Logits become f16, which is still eight times as fine as bf16. The gradient of a norm's output becomes bf16.
    """
    buffers, makers = dict(graph.buffers), {node.outputs[0]: node for node in graph.nodes}
    for node in graph.nodes:
        if isinstance(node.op, CrossEntropy):
            buffers[node.inputs[0]] = buffers[node.inputs[0]]._replace(dtype=F16)
        elif isinstance(node.op, NormalizeGradient) and isinstance((gain := makers[node.inputs[1]]).op, Map):
            incoming = buffers[gain.inputs[-1]]
            if incoming.alias_of is None:
                buffers[incoming.name] = incoming._replace(dtype=BF16)
    return Graph(buffers, graph.nodes)
