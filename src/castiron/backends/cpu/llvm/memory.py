"""Typed pointers, stack arrays and variables."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from castiron.backends.cpu.llvm.module import body
from castiron.backends.cpu.llvm.values import (
    ADDRESS,
    BOOL,
    I8,
    I32,
    I64,
    VOID,
    Index,
    Operand,
    Type,
    Value,
    call,
    constants,
    emit,
)

CACHE_LINE = 64


@dataclass(frozen=True)
class Pointer:
    """An address and what lies there. Offsets count elements."""

    address: Value
    element: Type

    def __add__(self, offset: Index) -> Pointer:
        moved = emit(ADDRESS, f"getelementptr {self.element}, {self.address}, {I64(offset)}")
        return Pointer(moved, self.element)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Operand) -> None:
        (self + index).store(self.element(value))

    def cast(self, element: Type) -> Pointer:
        return Pointer(self.address, element)

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Read consecutive elements. Lanes outside `mask` touch no memory and read as zero."""
        kind = self.element * lanes if lanes > 1 else self.element
        if mask is None:
            return emit(kind, f"load {kind}, {self.address}, align 1")
        return call(f"llvm.masked.load.{kind.suffix}.p0", kind, self.address, mask, kind(0))

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            body().lines.append(f"store {value}, {self.address}, align 1")
        else:
            mask = _opaque(mask) if value.type.bits < 32 else mask
            call(f"llvm.masked.store.{value.type.suffix}.p0", VOID, value, self.address, mask)

    def _spread(self, pitch: Index, lanes: int) -> Value:
        return emit(ADDRESS * lanes, f"getelementptr i8, {self.address}, {constants(I64, range(lanes)) * pitch}")

    def gather(self, stride: Index, lanes: int, mask: Value | None = None) -> Value:
        """`load`, of elements that lie `stride` apart."""
        return (
            self.load(lanes, mask) if stride == 1 else self.gather_bytes(stride * (self.element.bits // 8), lanes, mask)
        )

    def gather_bytes(self, pitch: Index, lanes: int, mask: Value | None = None) -> Value:
        kind, live = self.element * lanes, (BOOL * lanes)(1) if mask is None else mask
        return call(f"llvm.masked.gather.{kind.suffix}.v{lanes}p0", kind, self._spread(pitch, lanes), live, kind(0))

    def scatter(self, stride: Index, value: Value, mask: Value | None = None) -> None:
        lanes = value.type.lanes
        if stride == 1:
            self.store(value, mask)
        else:
            live = (BOOL * lanes)(1) if mask is None else mask
            places = self._spread(stride * (self.element.bits // 8), lanes)
            call(f"llvm.masked.scatter.{value.type.suffix}.v{lanes}p0", VOID, value, places, live)

    def prefetch(self) -> None:
        """Start fetching this line. Any address is safe."""
        reading, nearest_cache, data = I32(0), I32(3), I32(1)
        call("llvm.prefetch.p0", VOID, self.address, reading, nearest_cache, data)

    def atomic_load(self) -> Value:
        return emit(self.element, f"load atomic {self.element}, {self.address} seq_cst, align {self.element.bits // 8}")

    def atomic(self, operation: str, value: Operand) -> Value:
        """Apply "add", "xchg" or another of LLVM's atomic operations, and return the old value."""
        return emit(self.element, f"atomicrmw {operation} {self.address}, {self.element(value)} seq_cst")


def _opaque(mask: Value) -> Value:
    """If LLVM 22 sees that a narrowing store keeps just one lane, it forgets to narrow, and writes too much."""
    bits = mask.bits()
    slot = stack(bits.type, 1)
    slot.store(bits)
    return emit(bits.type, f"load volatile {bits.type}, {slot.address}").view(BOOL)


def stack(element: Type, count: int) -> Pointer:
    """An array that is private to the running thread."""
    return Pointer(Value(ADDRESS, body().allocate(f"{element}, i64 {count}, align {CACHE_LINE}")), element)


def table(element: Type, items: Iterable[Operand]) -> Pointer:
    """An array of constants."""
    module = body().module
    name = f"table.{len(module.definitions)}"
    module.constant(name, str(element), [str(element(each)) for each in items])
    return Pointer(Value(ADDRESS, f"@{name}"), element)


def text(string: str) -> Value:
    """As C has it."""
    return table(I8, string.encode() + b"\0").address


class Variable:
    """A value that run-time loops and branches can change. It ends up in a register."""

    def __init__(self, initial: Index) -> None:
        first = initial if isinstance(initial, Value) else I64(initial)
        self._slot = Pointer(Value(ADDRESS, body().allocate(str(first.type))), first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self._slot.load()

    @value.setter
    def value(self, new: Operand) -> None:
        self._slot[0] = new
