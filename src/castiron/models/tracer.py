"""What a model's forward function writes its graph with."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from castiron.ir.buffers import BufferSpec, Role, Scope, full_name
from castiron.ir.dtypes import F32, DType
from castiron.ir.formula import Expr, trace
from castiron.ir.graph import Graph, Primitive
from castiron.models.config import Config
from castiron.primitives import Map


@dataclass(frozen=True)
class Tracer:
    """Within a layer, names are that layer's, and reading falls back on the global ones."""

    graph: Graph
    config: Config
    layer: int | None = None
    attention_dtype: DType = F32  # Of its products, where no cache decides that.

    def at_layer(self, layer: int) -> "Tracer":
        return replace(self, layer=layer)

    def get(self, name: str) -> BufferSpec | None:
        return self.graph.buffers.get(full_name(name, self.layer)) or self.graph.buffers.get(name)

    def __getitem__(self, name: str) -> BufferSpec:
        return self.get(name) or self.graph.buffers[name]

    @property
    def _scope(self) -> Scope:
        return Scope.GLOBAL if self.layer is None else Scope.LAYER

    def apply(self, names: str, op: Primitive, *inputs: BufferSpec, role: Role = Role.ACTIVATION) -> BufferSpec:
        """Add a node whose outputs are the space-separated `names`, and return the first."""
        outputs = [full_name(name, self.layer) for name in names.split()]
        return self.graph.apply(op, inputs, outputs, self._scope, role)[0]

    def map(self, name: str, function: Callable[..., Expr], *inputs: BufferSpec) -> BufferSpec:
        return self.apply(name, Map(trace(function, len(inputs))), *inputs)

    def alias(self, name: str, buffer: BufferSpec) -> None:
        self.graph.declare([buffer._replace(name=full_name(name, self.layer), scope=self._scope, alias_of=buffer.name)])
