"""The rules that every graph keeps, checked after tracing and after each pass."""

from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dtypes import BF16, F16, F32
from castiron.ir.graph import Graph, GraphError, require

_GIVEN = (Role.INPUT, Role.WEIGHT, Role.GRAD, Role.STATE)  # They hold values before the first node runs.


def verify(graph: Graph) -> None:
    for spec in graph.buffers.values():
        _verify_buffer(graph, spec)
    written = {name for node in graph.nodes for name in node.outputs}
    ready = {name for name, spec in graph.buffers.items() if spec.role in _GIVEN and name not in written}
    defined = set(ready)
    for node in graph.nodes:
        if stale := [name for name in node.inputs if name not in ready]:
            why = "after it is overwritten" if stale[0] in defined else "before it is written"
            raise GraphError(f"{node.op.name} reads {stale[0]} {why}")
        for name, (shape, dtype) in zip(node.outputs, node.op.infer(*graph.specs(node.inputs)), strict=True):
            spec = graph.buffers[name]
            given = spec.role in (Role.INPUT, Role.WEIGHT) and spec.alias_of is None
            require(name not in defined and not given, "written twice", spec)
            rounded = dtype == F32 and spec.role in (Role.ACTIVATION, Role.OUTPUT) and spec.dtype in (BF16, F16)
            require(
                spec.shape == shape and (spec.dtype == dtype or rounded),
                f"{node.op.name} gives {dtype}{list(shape)}",
                spec,
            )
            defined.add(name)
        ready.difference_update(node.inputs[index] for index in node.op.updates)
        ready.update(node.outputs)
    for spec in graph.buffers.values():
        require(spec.role is not Role.OUTPUT or spec.name in written, "nothing writes the output", spec)


def _verify_buffer(graph: Graph, spec: BufferSpec) -> None:
    if spec.dtype.block > 1:
        width = spec.shape[-1]
        require(isinstance(width, int) and width % spec.dtype.block == 0, "rows must hold whole blocks", spec)
    seen = [spec.name]
    while spec.alias_of is not None:
        require(spec.alias_of in graph.buffers, f"the alias of {spec.alias_of} has no target", spec)
        require(spec.alias_of not in seen, "aliases form a circle", spec)
        target = graph.buffers[spec.alias_of]
        require((spec.shape, spec.dtype) == (target.shape, target.dtype), "an alias must match", spec, target)
        seen.append(target.name)
        spec = target
