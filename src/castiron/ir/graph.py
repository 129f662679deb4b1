"""The graph: primitives applied to named buffers, in an order in which they can run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, NamedTuple, Protocol

from castiron.ir.buffers import BufferSpec, Role, Scope
from castiron.ir.dims import Shape, Sizes
from castiron.ir.dtypes import Array, DType

Specs = Sequence[BufferSpec]
STEP = "step"


class GraphError(Exception):
    """A graph that breaks the IR's rules: a fault in a model file or a pass, not in the user's input."""


class Pattern(Enum):
    """How a primitive's output depends on its input, which is all that fusion needs to know of it."""

    ELEMENTWISE = auto()
    HEADWISE = auto()  # On elements of the same head.
    ROW = auto()  # On the whole row.
    PRODUCT = auto()  # On the whole row, through a matrix.
    SCATTER = auto()  # Element by element, but to other places.
    OPAQUE = auto()


class Result(NamedTuple):
    shape: Shape
    dtype: DType  # Where it is f32, a pass may choose bf16.


class Backward(Protocol):
    """What a gradient rule writes its nodes with."""

    def wants(self, buffer: BufferSpec) -> bool:
        """Whether a trained weight lies behind this buffer."""

    def reaching(self, output: BufferSpec) -> BufferSpec | None:
        """The gradient of an output other than the first, if it has one."""

    def apply(self, op: Primitive, *inputs: BufferSpec) -> list[BufferSpec]: ...

    def add(self, buffer: BufferSpec, gradient: BufferSpec) -> None:
        """Add to the buffer's gradient."""

    def update(self, buffer: BufferSpec, op: Primitive, *inputs: BufferSpec) -> None:
        """Let `op`, whose first input is the buffer's gradient so far, add to it in place."""


class Primitive(ABC):
    """One operation. Subclasses are frozen dataclasses whose fields are its constants."""

    pattern: ClassVar[Pattern] = Pattern.OPAQUE
    exact_inputs: ClassVar[tuple[int, ...]] = ()  # Those that must stay f32.

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def updates(self) -> tuple[int, ...]:
        """The inputs that the first outputs overwrite."""
        return ()

    @property
    def takes_prologue(self) -> bool:
        """Whether its first input can be computed row by row, as it is read."""
        return False

    @property
    def site(self) -> int | None:
        """A constant that differs between layers, and so reaches the kernel at run time."""
        return None

    def at(self, sizes: Sizes) -> Primitive:
        """Ready to `compute`, if that needs sizes which its inputs do not show."""
        return self

    @abstractmethod
    def infer(self, *inputs: BufferSpec) -> list[Result]:
        """The outputs' shapes and types. Raises `GraphError` for inputs that do not fit."""

    @abstractmethod
    def compute(self, *inputs: Array) -> list[Array]:
        """What the operation means, in NumPy."""

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        """Pass `incoming`, the gradient of the first output, on to the inputs that want theirs."""
        raise GraphError(f"{self.name} has no gradient")

    def rides_along(self, *inputs: BufferSpec) -> bool:
        """Whether this is a product so shallow that it can run within another's epilogue."""
        return False

    def rounded_inputs(self, *inputs: BufferSpec) -> Sequence[int]:
        """Those that lose nothing more by arriving as bf16."""
        return ()

    def flops(self, *inputs: tuple[int, ...]) -> int:
        """Multiplications and additions in matrix products, for inputs of these shapes."""
        return 0


def require(holds: bool, rule: str, *buffers: BufferSpec) -> None:
    if not holds:
        raise GraphError(f"{rule}: " + ", ".join(f"{each.name} is {each.dtype}{list(each.shape)}" for each in buffers))


class Node(NamedTuple):
    op: Primitive
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    segment: str = STEP  # The host may act between segments, and repeat or skip one. Each one's nodes are adjacent.
    backward: bool = False


Readers = dict[str, list[Node]]


@dataclass(eq=False)
class Graph:
    """Each buffer is written once. An update in place gives it a new name, an alias of the old."""

    buffers: dict[str, BufferSpec] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)

    def declare(self, specs: Iterable[BufferSpec]) -> None:
        for spec in specs:
            if spec.name in self.buffers:
                raise GraphError(f"{spec.name} is declared twice")
            self.buffers[spec.name] = spec

    def apply(
        self,
        op: Primitive,
        inputs: Iterable[BufferSpec],
        names: Iterable[str],
        scope: Scope = Scope.GLOBAL,
        role: Role = Role.ACTIVATION,
        segment: str = STEP,
        backward: bool = False,
    ) -> list[BufferSpec]:
        """Add a node, and derive the specs of its outputs."""
        operands = list(inputs)
        results = zip(names, op.infer(*operands), strict=True)
        outputs = [BufferSpec(name, role, shape, dtype, scope) for name, (shape, dtype) in results]
        for index, target in enumerate(operands[each] for each in op.updates):
            outputs[index] = outputs[index]._replace(role=target.role, alias_of=target.name)
        self.declare(outputs)
        reads, writes = (tuple(each.name for each in specs) for specs in (operands, outputs))
        self.nodes.append(Node(op, reads, writes, segment, backward))
        return outputs

    def repeat(self, node: Node, specs: Mapping[str, BufferSpec], suffix: str, renamed: dict[str, str]) -> None:
        """Add a copy of `node` whose outputs' names end in `suffix`. Inputs follow `renamed`, which is kept up."""
        renamed.update({name: name + suffix for name in node.outputs})
        self.declare(specs[name]._replace(name=renamed[name]) for name in node.outputs)
        inputs, outputs = (tuple(renamed.get(name, name) for name in names) for names in (node.inputs, node.outputs))
        self.nodes.append(node._replace(inputs=inputs, outputs=outputs))

    def specs(self, names: Iterable[str]) -> list[BufferSpec]:
        return [self.buffers[name] for name in names]

    def owner(self, name: str) -> str:
        """The buffer whose bytes `name` stands for."""
        while (target := self.buffers[name].alias_of) is not None:
            name = target
        return name

    def readers(self) -> Readers:
        found: Readers = {name: [] for name in self.buffers}
        for node in self.nodes:
            for name in node.inputs:
                found[name].append(node)
        return found
