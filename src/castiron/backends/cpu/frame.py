"""What stands between a kernel of the schedule and the code that is traced for it."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.llvm import ADDRESS, I64, Index, Module, Pointer, Value, entry_point, when
from castiron.backends.cpu.vector_math import element_type, narrow, widen
from castiron.backends.signature import Signature, dims_of
from castiron.ir.dims import Extent, substitute

Row = Index | tuple[Index, ...]  # A borrowed buffer can have several axes before its last.


class Frame:
    """A routine's arguments while it is traced.

    A routine is `void (i64 *values, i64 *slots, i64 *task)`. Argument i, an address or a number, is
    `values[slots[i]]`. It does task number `task[0]`, if there is one, and leaves the count of tasks in `task[1]`.
    """

    def __init__(self, isa: Isa, signature: Signature, values: Pointer, slots: Pointer, task: Pointer) -> None:
        self.isa, self.kernel, self.forms, self._task = isa, signature.kernel, dict(signature.forms), task.cast(I64)
        arguments = (values.cast(I64) + slots.cast(I64)[index] for index in itertools.count())
        self._operands = {name: next(arguments) for name in self.kernel.operands}
        self._addresses = {name: each.cast(ADDRESS).load() for name, each in self._operands.items()}
        self._sizes = {dim: next(arguments).load() for dim in dims_of(self.forms.values())}
        self.site = next(arguments).load() if any(node.op.site is not None for node in self.kernel.nodes) else I64(0)

    def __getitem__(self, name: str) -> Pointer:
        return Pointer(self._addresses[name], element_type(self.forms[name].dtype))

    def number(self, name: str) -> Value:
        """A buffer of one i64, which may have been passed in place of its address."""
        return (self[name] if self.forms[name].shape else self._operands[name]).load()

    def size(self, extent: Extent) -> Index:
        size: Index = substitute(extent, self._sizes)
        return size

    def length(self, name: str, axis: int = 0) -> Value:
        return I64(self.size(self.forms[name].shape[axis]))

    def rows(self, name: str) -> Value:
        """A vector is one row."""
        return self.length(name) if len(self.forms[name].shape) > 1 else I64(1)

    def row(self, name: str, index: Row) -> Pointer:
        """Where a row starts. A vector is every row."""
        form, start, indices = self.forms[name], self[name], index if isinstance(index, tuple) else (index,)
        for stride, each in zip((form.strides[:-1] or form.shape[1:][-1:]), indices, strict=False):
            start += I64(self.size(stride)) * each
        return start

    def step(self, name: str) -> Index:
        """From one column to the next."""
        return self.size(self.forms[name].strides[-1]) if self.forms[name].borrowed else 1

    def element(self, name: str, row: Row, column: Index) -> Pointer:
        return self.row(name, row) + column * self.step(name)

    def load(self, name: str, row: Row, column: Index, mask: Value | None = None) -> Value:
        """A vector of floats as f32, or of integers."""
        stored = self.element(name, row, column).gather(self.step(name), self.isa.lanes, mask)
        return widen(self.isa, stored, self.forms[name].dtype)

    def store(self, name: str, row: Row, column: Index, floats: Value, mask: Value | None = None) -> None:
        self.element(name, row, column).scatter(self.step(name), narrow(self.isa, floats, self.forms[name].dtype), mask)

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
