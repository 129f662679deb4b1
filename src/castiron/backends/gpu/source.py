"""Writes Triton source by tracing. Python's own loops and branches unroll; `loop` and `when` are the kernel's.

`tl` stands for `triton.language`: a call or an operator on it, or on any value, adds a line to the kernel.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

ENTRY = "kernel"
STAGES = "stages"  # A constant that any kernel may name: the depth of pipeline that it is compiled with.


@dataclass
class Body:
    arguments: dict[Hashable, tuple[Value, str]] = field(default_factory=dict)  # What each stands for, and its type.
    lines: list[str] = field(default_factory=list)
    depth: int = 0
    names: int = 0

    def add(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def fresh(self) -> Value:
        self.names += 1
        return Value(f"v{self.names}")

    def source(self) -> str:
        text = "\n".join(f"    {line}" for line in self.lines)
        uses = Counter(re.findall(r"\bv\d+", text))
        text = re.sub(r"(?m)^( +)(v\d+) = ", lambda found: found[0] if uses[found[2]] > 1 else found[1], text)
        return f"def {ENTRY}({', '.join(f'a{index}' for index in range(len(self.arguments)))}):\n{text}\n"


_BODY: ContextVar[Body] = ContextVar("body")


@contextmanager
def tracing() -> Iterator[Body]:
    token = _BODY.set(Body())
    try:
        yield _BODY.get()
    finally:
        _BODY.reset(token)


def _text(operand: Any) -> str:
    return f"float('{operand}')" if isinstance(operand, float) and not math.isfinite(operand) else repr(operand)


def _emit(expression: str) -> Value:
    body = _BODY.get()
    body.add(f"{(name := body.fresh())} = {expression}")
    return name


def _operator(symbol: str) -> tuple[Callable[[Value, Term], Value], Callable[[Value, Term], Value]]:
    def apply(left: Term, right: Term) -> Value:
        return _emit(f"{_text(left)} {symbol} {_text(right)}")

    return apply, lambda right, left: apply(left, right)


class Value:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_"):
            raise AttributeError(name)
        return Value(f"{self}.{name}")

    def __call__(self, *operands: Any, **named: Any) -> Value:
        """Keywords that are None are left out."""
        keywords = (f"{name}={_text(each)}" for name, each in named.items() if each is not None)
        return _emit(f"{self}({', '.join([*map(_text, operands), *keywords])})")

    def __getitem__(self, axes: tuple[slice | None, ...]) -> Value:
        return _emit(f"{self}[{', '.join('None' if axis is None else ':' for axis in axes)}]")

    __add__, __radd__ = _operator("+")
    __sub__, __rsub__ = _operator("-")
    __mul__, __rmul__ = _operator("*")
    __truediv__, __rtruediv__ = _operator("/")
    __floordiv__, __rfloordiv__ = _operator("//")
    __mod__, __rmod__ = _operator("%")
    __and__, __rand__ = _operator("&")
    __or__, __ror__ = _operator("|")
    __xor__, __rxor__ = _operator("^")
    __lshift__, __rlshift__ = _operator("<<")
    __rshift__, __rrshift__ = _operator(">>")
    __lt__, __gt__ = _operator("<")
    __le__, __ge__ = _operator("<=")
    eq, ne = _operator("==")[0], _operator("!=")[0]

    def __neg__(self) -> Value:
        return _emit(f"-{self}")

    def __abs__(self) -> Value:
        return tl.abs(self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth yet: use `when` or `tl.where`")


Term = Value | float
Index = Value | int
tl = Value("tl")


class Variable:
    """A value that a loop or a branch may change. Its type and shape must stay."""

    def __init__(self, initial: Term) -> None:
        self._name = _emit(_text(initial))

    @property
    def value(self) -> Value:
        return _emit(repr(self._name))

    @value.setter
    def value(self, new: Term) -> None:
        _BODY.get().add(f"{self._name} = {_text(new)}")


def argument(key: Hashable, kind: str = "i32") -> Value:
    """What the launch will supply for `key`. `kind` is as a signature spells it.

    An address is aligned to 16 bytes, unless its kind ends in a colon and another number.
    """
    arguments = _BODY.get().arguments
    return arguments.setdefault(key, (Value(f"a{len(arguments)}"), kind))[0]


@contextmanager
def _block(header: str) -> Iterator[None]:
    body = _BODY.get()
    body.add(f"{header}:")
    body.depth += 1
    yield
    body.depth -= 1


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with _block(f"if {condition}"):
        yield


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    going = Variable(condition())
    with _block(f"while {going._name}"):
        yield
        going.value = condition()


def loop(start: Index, stop: Index, step: Index = 1, **hints: int | str) -> Iterator[Value]:
    """The body of `for i in loop(...)` is traced once. `hints` are those of `tl.range`."""
    index, options = _BODY.get().fresh(), "".join(f", {name}={value}" for name, value in hints.items())
    with _block(f"for {index} in tl.range({start}, {stop}, {step}{options})"):
        yield _emit(f"tl.cast({index}, tl.int32)")  # The interpreter counts in Python's integers.


def split(pairs: Value) -> tuple[Value, Value]:
    """Along the last axis, whose length is two."""
    body = _BODY.get()
    first, second = body.fresh(), body.fresh()
    body.add(f"{first}, {second} = tl.split({pairs})")
    return first, second


def both(*conditions: Value | None) -> Value | None:
    """None is a mask that hides nothing."""
    result = None
    for condition in conditions:
        result = condition if result is None else result if condition is None else result & condition
    return result


def ceil_div(count: Any, size: Any) -> Any:
    return (count + (size - 1)) // size


def power_of_two(count: int) -> int:
    """The least that is not below `count`. Every axis of a tile is one."""
    return 1 << max(count - 1, 0).bit_length()
