"""What stands between a kernel of the schedule and the code that is traced for it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.llvm import ADDRESS, I64, Index, Module, Pointer, Value, entry_point, when
from castiron.backends.cpu.vector_math import element_type
from castiron.ir.buffers import BufferSpec, Panels
from castiron.ir.dims import Dim, Extent, Shape, fixed, substitute, symbols
from castiron.ir.dtypes import DType
from castiron.ir.graph import Node
from castiron.ir.schedule import Kernel


class Form(NamedTuple):
    """All that code depends on in a buffer."""

    shape: Shape
    dtype: DType
    layout: Panels | None

    @property
    def width(self) -> int:
        return fixed(self.shape[-1])


@dataclass(frozen=True)
class Signature:
    """A kernel with its buffers renamed by position, so that every layer shares one compiled copy."""

    kernel: Kernel
    forms: tuple[tuple[str, Form], ...]

    @staticmethod
    def of(kernel: Kernel, specs: dict[str, BufferSpec]) -> "Signature":
        local = {name: f"b{index}" for index, name in enumerate((*kernel.operands, *kernel.absorbed))}

        def rename(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple([local[name] for name in names])

        nodes = tuple(Node(node.op, rename(node.inputs), rename(node.outputs)) for node in kernel.nodes)
        forms = tuple((local[name], Form(specs[name].shape, specs[name].dtype, specs[name].layout)) for name in local)
        return Signature(Kernel(nodes, rename(kernel.reads), rename(kernel.writes), rename(kernel.scratch)), forms)

    @cached_property
    def dims(self) -> list[Dim]:
        """The run-time sizes that follow the operands in a launch's arguments."""
        return list(dict.fromkeys(dim for _, form in self.forms for extent in form.shape for dim in symbols(extent)))


class Frame:
    """A routine's arguments while it is traced.

    A routine is `void (i64 *values, i64 *slots, i64 *task)`. Argument i, an address or a size, is
    `values[slots[i]]`. It does task number `task[0]`, if there is one, and leaves the count of tasks in `task[1]`.
    """

    def __init__(self, isa: Isa, signature: Signature, values: Pointer, slots: Pointer, task: Pointer) -> None:
        self.isa, self.kernel, self.forms, self._task = isa, signature.kernel, dict(signature.forms), task.cast(I64)
        operands = signature.kernel.operands
        places = [values.cast(I64) + slots.cast(I64)[i] for i in range(len(operands) + len(signature.dims))]
        self._addresses = {name: place.cast(ADDRESS).load() for name, place in zip(operands, places, strict=False)}
        self._sizes = {dim: place.load() for dim, place in zip(signature.dims, places[len(operands) :], strict=True)}

    def __getitem__(self, name: str) -> Pointer:
        return Pointer(self._addresses[name], element_type(self.forms[name].dtype))

    def size(self, extent: Extent) -> Index:
        size: Index = substitute(extent, self._sizes)
        return size

    def length(self, name: str, axis: int = 0) -> Value:
        return I64(self.size(self.forms[name].shape[axis]))

    def row(self, name: str, index: Index) -> Pointer:
        """The start of a row of a row-major matrix."""
        return self[name] + self.length(name, -1) * index

    def tasks(self, count: Index) -> Iterator[Value]:
        """The routine's parallel loop. No result may depend on which thread takes which task."""
        self._task[1] = count
        task = self._task[0]
        with when(task < count):
            yield task


Phase = Callable[[Frame], None]


class Routine(NamedTuple):
    """One native function: a phase of a kernel. All its tasks end before the next routine starts."""

    phase: Phase
    signature: Signature

    @property
    def identity(self) -> str:
        return f"{self.phase.__module__}.{self.phase.__qualname__} {self.signature}"

    def trace(self, module: Module, name: str, isa: Isa) -> None:
        with entry_point(module, name, 3) as arguments:
            self.phase(Frame(isa, self.signature, *arguments))
