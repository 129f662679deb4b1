"""Makes every product's right operand ready to use."""

from collections.abc import Collection
from dataclasses import replace

from castiron.ir.buffers import Role
from castiron.ir.dtypes import DType
from castiron.ir.graph import Graph
from castiron.primitives import Matmul, Pack


def pack_operands(graph: Graph, trained: Collection[str], dtype: DType) -> Graph:
    """A frozen weight is packed once, at load. Anything else gets a `Pack` node, which a segment's products share."""
    result = Graph(dict(graph.buffers))
    for node in graph.nodes:
        if isinstance(node.op, Matmul):
            left, right = node.inputs[0], graph.buffers[node.inputs[1]]
            frozen = right.role is Role.WEIGHT and graph.owner(right.name) not in trained
            if node.op.right_transposed or not frozen:
                packed = f"{right.name}.{'transposed' if node.op.right_transposed else 'packed'}"
                if packed not in result.buffers:
                    op = Pack(dtype, node.op.right_transposed)
                    result.apply(op, [right], [packed], right.scope, Role.ACTIVATION, node.segment, node.backward)
                node = node._replace(op=replace(node.op, right_transposed=False), inputs=(left, packed))
        result.nodes.append(node)
    return result
