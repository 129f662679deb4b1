"""Typed scalars and vectors whose operators emit LLVM instructions.

Python numbers and scalars spread over the lanes of the vector that they meet. No operation is reassociated, so
a kernel rounds exactly as it is written.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from castiron.backends.cpu.llvm.module import body


@dataclass(frozen=True)
class Type:
    element: str
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def __mul__(self, lanes: int) -> Type:
        """`F32 * 16` is a vector of sixteen floats."""
        return Type(self.element, self.bits, lanes)

    def __call__(self, number: Operand) -> Value:
        """A constant of this type, or a scalar of it in every lane."""
        if isinstance(number, Value):
            if number.type * 1 != self * 1:
                raise TypeError(f"expected {self}, got {number.type}")
            return number.splat(self.lanes)
        if self.is_float:
            (rounded,) = struct.unpack("f", struct.pack("f", number)) if self.bits < 64 else (number,)
            literal = "0x" + struct.pack(">d", rounded).hex()
        else:
            literal = str(int(number))
        return Value(self, literal if self.lanes == 1 else f"splat ({self.element} {literal})")

    @property
    def nothing(self) -> Value:
        return Value(self, {"void": "", "ptr": "null"}.get(self.element, "zeroinitializer"))

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "bfloat", "float", "double")

    @property
    def suffix(self) -> str:
        """How the names of overloaded intrinsics spell this type."""
        return f"{f'v{self.lanes}' * (self.lanes > 1)}{'f' if self.is_float else 'i'}{self.bits}"


BOOL, I8, I16, I32, I64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
F16, BF16, F32, F64 = Type("half", 16), Type("bfloat", 16), Type("float", 32), Type("double", 64)
ADDRESS, VOID = Type("ptr", 64), Type("void", 0)


def emit(result: Type, instruction: str) -> Value:
    return Value(result, body().assign(instruction))


def unify(*operands: Operand) -> list[Value]:
    widest = max((each.type for each in operands if isinstance(each, Value)), key=lambda each: each.lanes)
    return [widest(each) for each in operands]


def _binary(integer: str, floating: str = "", *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = unify(other, self) if reflected else unify(self, other)
        instruction = floating if a.type.is_float else integer
        return emit(BOOL * a.type.lanes if "cmp" in instruction else a.type, f"{instruction} {a}, {b.name}")

    return method


@dataclass(frozen=True)
class Value:
    """A scalar or a vector. Integers compare as signed; `>>`, `//` and `%` take them as unsigned."""

    type: Type
    name: str

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("udiv"), _binary("udiv", reflected=True)
    __mod__ = _binary("urem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__, shift_signed = _binary("shl"), _binary("lshr"), _binary("ashr")
    __lt__, __le__ = _binary("icmp slt", "fcmp olt"), _binary("icmp sle", "fcmp ole")
    __gt__, __ge__ = _binary("icmp sgt", "fcmp ogt"), _binary("icmp sge", "fcmp oge")
    eq, ne = _binary("icmp eq", "fcmp oeq"), _binary("icmp ne", "fcmp une")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known until the kernel runs: use `when` or `select`")

    def __neg__(self) -> Value:
        return emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def to(self, element: Type, *, signed: bool = True) -> Value:
        """Convert each lane. Floats become integers by truncation."""
        source, target = self.type, element * self.type.lanes
        if source == target:
            return self
        if source.is_float != target.is_float:
            instruction = "fptosi" if source.is_float else "sitofp"
        elif source.is_float:
            instruction = "fpext" if target.bits > source.bits else "fptrunc"
        else:
            instruction = "trunc" if target.bits < source.bits else "sext" if signed and source.bits > 1 else "zext"
        return emit(target, f"{instruction} {self} to {target}")

    def view(self, element: Type) -> Value:
        """The same bits as lanes of another type."""
        target = element * (self.type.bits * self.type.lanes // element.bits)
        return emit(target, f"bitcast {self} to {target}")

    def as_integer(self) -> Value:
        """Of an address."""
        return emit(I64, f"ptrtoint {self} to i64")

    def splat(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        if self.type.lanes > 1:
            raise TypeError(f"cannot spread {self.type} over {lanes} lanes")
        first = emit(self.type * lanes, f"insertelement {self.type * lanes} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def lane(self, index: Index) -> Value:
        return emit(self.type * 1, f"extractelement {self}, {I64(index)}")

    def shuffle(self, picks: Iterable[int], following: Value | None = None) -> Value:
        """Pick lanes out of this vector and the one following it."""
        indices = constants(I32, picks)
        second = self if following is None else following
        return emit(self.type * indices.type.lanes, f"shufflevector {self}, {second}, {indices}")

    def interleave(self, other: Value, first: int = 0, count: int | None = None) -> Value:
        """`count` lanes from `first` on, of this vector and of `other` in turn."""
        lanes = self.type.lanes
        return self.shuffle((first + i // 2 + i % 2 * lanes for i in range(2 * (count or lanes))), other)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce the lanes to a scalar, by halves."""
        half = self.type.lanes // 2
        if half == 1:
            return combine(self.lane(0), self.lane(1))
        return combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(combine)

    def sum(self) -> Value:
        return self.fold(lambda a, b: a + b)

    def bits(self) -> Value:
        """A mask as an integer, lane 0 lowest."""
        return self.view(Type(f"i{self.type.lanes}", self.type.lanes))

    def any(self) -> Value:
        return self.bits().ne(0)


Operand = Value | int | float
Index = Value | int  # An i64, known while tracing or only at run time.


def constants(element: Type, numbers: Iterable[int]) -> Value:
    lanes = [str(element(number)) for number in numbers]
    return Value(element * len(lanes), f"<{', '.join(lanes)}>")


def join(vectors: Sequence[Value]) -> Value:
    """One long vector, from a number of them that is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return first.shuffle(range(2 * first.type.lanes), second)


def first_lanes(count: Index, lanes: int) -> Value:
    """A mask of the first `count` lanes; `count` may be negative or above `lanes`."""
    return constants(I32, range(lanes)) < I64(count).to(I32)


def call(name: str, result: Type, *arguments: Value) -> Value:
    """Call an intrinsic or a function of the C library."""
    types = ", ".join(str(each.type) for each in arguments)
    body().module.declarations[name] = f"declare {result} @{name}({types})"
    return invoke(f"@{name}", result, *arguments)


def invoke(function: str, result: Type, *arguments: Value) -> Value:
    instruction = f"call {result} {function}({', '.join(map(str, arguments))})"
    if result != VOID:
        return emit(result, instruction)
    body().lines.append(instruction)
    return Value(VOID, "")


def instruction(name: str, results: Sequence[str], **arguments: Value) -> list[Value]:
    """One machine instruction that LLVM has no intrinsic for, on fixed 32-bit registers."""
    registers = ",".join([*(f"={{{each}}}" for each in results), *(f"{{{each}}}" for each in arguments)])
    record = Type(f"{{{', '.join(['i32'] * len(results))}}}", 32 * len(results))
    together = invoke(f'asm sideeffect "{name}", "{registers}"', record, *arguments.values())
    return [emit(I32, f"extractvalue {together}, {index}") for index in range(len(results))]


def intrinsic(name: str, *operands: Operand) -> Value:
    """Call one of LLVM's lane-wise intrinsics, such as sqrt."""
    values = unify(*operands)
    return call(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return intrinsic("fmuladd", a, b, c)


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    if not isinstance(chosen, Value) and not isinstance(otherwise, Value):
        chosen = (F32 if isinstance(chosen, float) else I64)(chosen)
    a, b = unify(chosen, otherwise)
    a, b = (each.splat(max(a.type.lanes, condition.type.lanes)) for each in (a, b))
    return emit(a.type, f"select {condition}, {a}, {b}")


def maximum(a: Operand, b: Operand) -> Value:
    """The larger operand, or `b` if either is NaN."""
    a, b = unify(a, b)
    return select(a > b, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller operand, or `b` if either is NaN."""
    a, b = unify(a, b)
    return select(a < b, a, b)


def clamp(value: Index, low: Index, high: Index) -> Value:
    return minimum(maximum(I64(value), low), high)


def ceil_div(count: Index, size: Index) -> Value:
    return (I64(count) + size - 1) // size
