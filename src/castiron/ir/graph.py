"""The graph: primitives applied to named buffers, in an order in which they can run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from castiron.ir.buffers import BufferSpec, Role, Scope
from castiron.ir.dims import Shape
from castiron.ir.dtypes import Array, DType


class GraphError(Exception):
    """A graph that breaks the IR's rules: a fault in a model file or a pass, not in the user's input."""


class Pattern(Enum):
    """How a primitive's output depends on its first input, which is all that passes need to know of it."""

    ELEMENTWISE = auto()  # On the same element, or on one close by in its row.
    ROW = auto()  # On the whole row.
    PRODUCT = auto()  # On the whole row, through a matrix.
    SCATTER = auto()  # Element by element, but into state.
    OPAQUE = auto()


class Result(NamedTuple):
    shape: Shape
    dtype: DType


class Primitive(ABC):
    """One operation. Subclasses are frozen dataclasses whose fields are its constants."""

    pattern: ClassVar[Pattern] = Pattern.OPAQUE
    updates: ClassVar[int | None] = None  # The input, if any, that the first output overwrites.

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def infer(self, *inputs: BufferSpec) -> list[Result]:
        """The outputs' shapes and types. Raises `GraphError` for inputs that do not fit."""

    @abstractmethod
    def compute(self, *inputs: Array) -> list[Array]:
        """What the operation means, in NumPy."""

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


@dataclass
class Graph:
    """Each buffer is written once. An update of state gives it a new name, an alias of the old."""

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
    ) -> list[BufferSpec]:
        """Add a node, and derive the specs of its outputs."""
        operands = list(inputs)
        results = zip(names, op.infer(*operands), strict=True)
        outputs = [BufferSpec(name, role, shape, dtype, scope) for name, (shape, dtype) in results]
        if op.updates is not None:
            outputs[0] = outputs[0]._replace(role=Role.STATE, alias_of=operands[op.updates].name)
        self.declare(outputs)
        self.nodes.append(Node(op, tuple(each.name for each in operands), tuple(each.name for each in outputs)))
        return outputs

    def owner(self, name: str) -> str:
        """The buffer whose bytes `name` stands for."""
        while (target := self.buffers[name].alias_of) is not None:
            name = target
        return name

    def readers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {name: [] for name in self.buffers}
        for node in self.nodes:
            for name in node.inputs:
                found[name].append(node)
        return found
