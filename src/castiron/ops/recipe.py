"""What an operation says of itself, and the checks that all of them make."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from castiron.errors import CastironError
from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Dim, Shape
from castiron.ir.dtypes import BF16, F16, F32, I32, I64, U8, U16, DType
from castiron.ir.graph import Graph

ROWS = Dim("rows")
MOST_ROWS = 2**30
NUMBERS = ("seed", "offset", "columns")  # What a call can pass by value, in order.
ARGUMENTS = {"result": "out", "hidden": "hidden_out"}  # What a caller calls the results.

FLOAT_NAMES = {"float32": F32, "bfloat16": BF16, "float16": F16}
DTYPES = FLOAT_NAMES | {"bool": U8, "uint8": U8, "uint16": U16, "int32": I32, "int64": I64}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Operand(NamedTuple):
    """A caller's array. While PyTorch traces a call, its sizes may be symbolic."""

    name: str
    shape: tuple[Any, ...]
    dtype: str

    def require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise CastironError(f"{self.name} must {rule}, but it is {self.dtype} {list(self.shape)}.")

    def typed(self, names: Collection[str]) -> DType:
        self.require(self.dtype in names, f"be {' or '.join(dict.fromkeys(names))}")
        return DTYPES[self.dtype]

    def require_broadcast(self, shape: Sequence[int]) -> None:
        pairs = zip(self.shape[::-1], shape[::-1], strict=False)
        fits = len(self.shape) <= len(shape) and all(own == wanted or own == 1 for own, wanted in pairs)
        self.require(fits, f"broadcast to {list(shape)}")


class Lying(Enum):
    """How kernels can take an array. One that lies otherwise is copied."""

    BY_ROWS = auto()
    EITHER_WAY = auto()
    ANYHOW = auto()


class Use(NamedTuple):
    """How a graph sees an array."""

    shape: tuple[Any, ...]  # As the caller sees it, after broadcasting.
    axes: Shape  # As the graph does. If it has two, the first stands for all the caller's leading axes.
    dtype: DType
    lying: Lying = Lying.ANYHOW
    transposed: bool = False  # Then `axes` are the other way round.
    order: tuple[int, ...] = ()  # Of the caller's axes in a new array, outermost first.


class Recipe(Protocol):
    """An operation's settings: a named tuple of numbers and text, which are the arguments of its custom op too."""

    def __hash__(self) -> int: ...

    @property
    def results(self) -> tuple[str, ...]: ...

    def check(self, operands: Mapping[str, Operand]) -> dict[str, Use]:
        """Of the inputs, the first of which gives the type of the products, and of the results."""

    def trace(self, graph: Graph, given: Mapping[str, BufferSpec]) -> list[BufferSpec]:
        """Add the nodes, and give the results. Any beyond `results` are dropped."""


def key_uses(operands: Mapping[str, Operand]) -> dict[str, Use]:
    """A seed or an offset that is an array. Otherwise it is passed by value."""
    given = [operands[name] for name in ("seed", "offset") if name in operands]
    for each in given:
        each.require(all(size == 1 for size in each.shape), "have one element")
    return {each.name: Use(each.shape, (1,), each.typed(["int64"])) for each in given}


def gradient_of(name: str) -> str:
    return f"{name}.gradient"


def saved(index: int) -> str:
    """Names what a forward call leaves for its backward one."""
    return f"saved{index}"
