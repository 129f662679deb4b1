"""What stands between a kernel of the schedule and the code that is traced for it."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.llvm import ADDRESS, I64, Index, Module, Pointer, Value, entry_point, when
from castiron.backends.cpu.vector_math import element_type, narrow, widen
from castiron.backends.signature import Signature, dims_of
from castiron.ir.dims import Extent, substitute


class Frame:
    """A routine's arguments while it is traced.

    A routine is `void (i64 *values, i64 *slots, i64 *task)`. Argument i, an address or a number, is
    `values[slots[i]]`. It does task number `task[0]`, if there is one, and leaves the count of tasks in `task[1]`.
    """

    def __init__(self, isa: Isa, signature: Signature, values: Pointer, slots: Pointer, task: Pointer) -> None:
        self.isa, self.kernel, self.forms, self._task = isa, signature.kernel, dict(signature.forms), task.cast(I64)
        arguments = (values.cast(I64) + slots.cast(I64)[index] for index in itertools.count())
        self._addresses = {name: next(arguments).cast(ADDRESS).load() for name in self.kernel.operands}
        self._sizes = {dim: next(arguments).load() for dim in dims_of(self.forms.values())}
        self.site = next(arguments).load() if any(node.op.site is not None for node in self.kernel.nodes) else I64(0)

    def __getitem__(self, name: str) -> Pointer:
        return Pointer(self._addresses[name], element_type(self.forms[name].dtype))

    def size(self, extent: Extent) -> Index:
        size: Index = substitute(extent, self._sizes)
        return size

    def length(self, name: str, axis: int = 0) -> Value:
        return I64(self.size(self.forms[name].shape[axis]))

    def rows(self, name: str) -> Value:
        """A vector is one row."""
        return self.length(name) if len(self.forms[name].shape) > 1 else I64(1)

    def row(self, name: str, index: Index) -> Pointer:
        """The start of a row of a row-major matrix. A vector is every row."""
        return self[name] + self.length(name, -1) * index if len(self.forms[name].shape) > 1 else self[name]

    def load(self, name: str, row: Index, column: Index, mask: Value | None = None) -> Value:
        """A vector of floats, as f32."""
        return widen(self.isa, (self.row(name, row) + column).load(self.isa.lanes, mask), self.forms[name].dtype)

    def store(self, name: str, row: Index, column: Index, floats: Value, mask: Value | None = None) -> None:
        (self.row(name, row) + column).store(narrow(self.isa, floats, self.forms[name].dtype), mask)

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
