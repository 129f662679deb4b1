"""Takes a kernel's nodes apart: the prologue, and groups of products whose results meet in an epilogue."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from castiron.backends.gpu.frame import Frame, pitch
from castiron.backends.gpu.kernels.rows import walked_shape
from castiron.backends.gpu.source import Term, Value
from castiron.ir.dims import Extent
from castiron.ir.dtypes import BF16, F16, F32, DType
from castiron.ir.graph import Node
from castiron.primitives import ADD, Matmul

THIN = 64  # A result with no more rows or columns than this waits on memory, not on arithmetic.

_Item = TypeVar("_Item")


class Operand(NamedTuple):
    name: str
    transposed: bool  # Then its rows run along the depth.


class Product(NamedTuple):
    left: Operand
    right: Operand
    result: str
    sum: str  # The result of the first product that is added to the same total. They share one accumulator.
    depth: Extent
    dtype: DType  # Of the factors as they are multiplied.


@dataclass(eq=False)
class Part:
    products: list[Product]
    epilogue: list[Node]
    rows: Extent
    columns: int
    covered: int  # The columns with any padding, which needs its zeros too.

    @property
    def sums(self) -> list[str]:
        return list(dict.fromkeys(each.sum for each in self.products))

    @property
    def loops(self) -> list[list[Product]]:
        """Products that share an operand read it once, in one loop."""
        return _connected(self.products, lambda each: (each.left, each.right))

    def results(self, sums: dict[str, Value]) -> dict[str, Term]:
        """Adding minus zero changes nothing, so it compiles to nothing."""
        return {each.result: sums.get(each.result, -0.0) for each in self.products}


def _connected(items: Sequence[_Item], links: Callable[[_Item], Iterable[Hashable]]) -> list[list[_Item]]:
    """Groups of items that have links in common, each in its first order."""
    groups: list[tuple[set[Hashable], list[int]]] = []
    for index, item in enumerate(items):
        keys, members = set(links(item)), [index]
        for group in [each for each in groups if each[0] & keys]:
            groups.remove(group)
            keys, members = keys | group[0], members + group[1]
        groups.append((keys, members))
    return [[items[index] for index in members] for members in sorted(sorted(members) for _, members in groups)]


def take_apart(frame: Frame) -> tuple[list[Node], list[Part]]:
    """Gives the prologue and the parts."""
    nodes, prologue = frame.kernel.nodes, list[Node]()
    needed = {name for node in nodes if isinstance(node.op, Matmul) for name in node.inputs}
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            prologue.insert(0, node)
            needed.update(node.inputs)
    made = {name for node in nodes if node not in prologue for name in node.outputs}

    def links(node: Node) -> list[Hashable]:
        shape, names = walked_shape(frame, node), node.inputs + node.outputs
        if not isinstance(node.op, Matmul):
            return [name for name in names if name in made or frame.forms[name].shape == shape]
        thin = any(isinstance(extent, int) and extent <= THIN for extent in shape)
        return [node.outputs[0], *((name, shape) for name in node.inputs if thin)]

    groups = _connected([node for node in nodes if node not in prologue], links)
    return prologue, [_part(frame, group) for group in groups]


def _factor_type(left: DType, right: DType, precise: bool) -> DType:
    if right.block > 1:
        return F32 if precise and left == F32 else BF16
    return F32 if right == F16 and left == F32 else right


def _part(frame: Frame, nodes: list[Node]) -> Part:
    def total(name: str) -> str:
        """Follows a value through plain additions, for as long as nothing else can see it."""
        readers = [node for node in nodes for each in node.inputs if each == name]
        hidden = name not in frame.kernel.writes and frame.forms[name].dtype == F32
        return total(readers[0].outputs[0]) if hidden and [node.op for node in readers] == [ADD] else name

    products, firsts = list[Product](), dict[str, str]()
    for node in nodes:
        if isinstance(op := node.op, Matmul):
            left, right = Operand(node.inputs[0], op.left_transposed), Operand(node.inputs[1], op.right_transposed)
            (result,), stored = node.outputs, frame.forms[right.name].dtype
            dtype = _factor_type(frame.forms[left.name].dtype, stored, op.precise)
            depth = frame.forms[left.name].shape[0 if left.transposed else 1]
            products.append(Product(left, right, result, firsts.setdefault(total(result), result), depth, dtype))
    form, epilogue = frame.forms[products[0].result], [node for node in nodes if not isinstance(node.op, Matmul)]
    return Part(products, epilogue, form.shape[0], form.width, pitch(form))
