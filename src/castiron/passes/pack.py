"""Makes every product's right operand ready to use."""

from collections.abc import Collection
from dataclasses import replace

from castiron.ir.buffers import Role
from castiron.ir.dtypes import BF16, DType
from castiron.ir.graph import Graph, Node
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


def unpack_operands(graph: Graph) -> Graph:
    """For a device that reads a matrix either way round: only changes of type are left, one for each matrix.

    Such a device unpacks block formats within the product. A left operand that is wider than the right one is
    rounded once, for all the products that read it.
    """
    result = Graph(dict(graph.buffers))
    packs = {node.outputs[0]: (node.op, node.inputs[0]) for node in graph.nodes if isinstance(node.op, Pack)}
    made: dict[tuple[str, str], str] = {}

    def as_type(name: str, dtype: DType, reader: Node) -> str:
        spec = graph.buffers[name]
        if spec.dtype == dtype or (spec.dtype.block > 1 and dtype == BF16):
            return name
        if (key := (graph.owner(name), reader.segment)) not in made:
            made[key] = f"{name}.{reader.segment}.{dtype}"
            op = Pack(dtype, transposed=False)
            result.apply(op, [spec], [made[key]], spec.scope, Role.ACTIVATION, reader.segment, reader.backward)
        return made[key]

    for node in graph.nodes:
        if isinstance(node.op, Pack):
            del result.buffers[node.outputs[0]]
            continue
        if isinstance(node.op, Matmul) and node.inputs[1] in packs:
            left, (pack, right) = node.inputs[0], packs[node.inputs[1]]
            inputs = as_type(left, BF16, node) if pack.dtype == BF16 else left, as_type(right, pack.dtype, node)
            node = node._replace(op=replace(node.op, right_transposed=pack.transposed), inputs=inputs)
        result.nodes.append(node)
    return result
