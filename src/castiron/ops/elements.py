"""A caller's element-wise function: first as text, which a custom op can carry, and then as a formula.

A line is a function's name and its arguments. `v0` is the element and `v3` the value of line 3; `#1` is the second of
the call's numbers; and `None` and `tanh` stand for themselves. The last line is the result.
"""

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from castiron.errors import CastironError
from castiron.ir.formula import Expr, Formula, trace_anew
from castiron.ops.vocabulary import ALIASES, FUNCTIONS

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid")
_UPDATES, _MOST_STEPS = ("add", "sub", "mul", "div", "pow"), 1000


class _Script:
    def __init__(self, argument: str, constants: list[float]) -> None:
        self.argument, self.constants = argument, constants
        self.lines: list[str] = []

    def refuse(self, reason: str) -> CastironError:
        return CastironError(f"{self.argument} {reason}.")

    def word(self, name: str, value: Any) -> str:
        if isinstance(value, Element) and value.script is self:
            return f"v{value.index}"
        if (name == "clamp" and value is None) or (
            name == "gelu" and isinstance(value, str) and value in ("tanh", "none")
        ):
            return str(value)
        if not isinstance(value, numbers.Real):
            raise self.refuse(f"uses a {type(value).__name__}. Use numbers, and pass an array as a bias or a scale")
        self.constants.append(float(value))
        return f"#{len(self.constants) - 1}"

    def call(self, name: str, /, *operands: Any, inplace: bool = False, **named: Any) -> "Element":
        if (name := ALIASES.get(name, name)) not in FUNCTIONS:
            raise self.refuse(f"uses {name}, which is not one of the functions that can be fused")
        if len(self.lines) == _MOST_STEPS:
            raise self.refuse(f"has more than {_MOST_STEPS:,} steps")
        words = [self.word(name, each) for each in operands] + [
            f"{key}={self.word(name, each)}" for key, each in named.items()
        ]
        self.lines.append(" ".join([name, *words]))
        if inplace:
            operands[0].index = len(self.lines)
        return Element(self, len(self.lines))


def _method(name: str, reflected: bool = False, inplace: bool = False) -> Callable[..., Any]:
    def method(self: "Element", *others: Any) -> "Element":
        return self.script.call(name, *((*others, self) if reflected else (self, *others)), inplace=inplace)

    return method


class Element:
    """Stands for any one value of a matrix. Truth is 1 or 0."""

    def __init__(self, script: _Script, index: int) -> None:
        self.script, self.index = script, index

    __add__, __radd__, __mul__, __rmul__ = _method("add"), _method("add", True), _method("mul"), _method("mul", True)
    __sub__, __rsub__, __pow__, __rpow__ = _method("sub"), _method("sub", True), _method("pow"), _method("pow", True)
    __truediv__, __rtruediv__, __neg__, __abs__ = _method("div"), _method("div", True), _method("neg"), _method("abs")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = (_method(name, inplace=True) for name in _UPDATES)
    __pos__, __mod__, __floordiv__ = _method("float"), _method("remainder"), _method("floor_divide")
    __eq__, __ne__ = _method("eq"), _method("ne")
    __and__, __or__, __invert__ = _method("mul"), _method("maximum"), _method("logical_not")

    def __bool__(self) -> bool:
        raise self.script.refuse("branches on its value, which is not known yet. Use where, maximum or clip")

    def __float__(self) -> float:
        raise self.script.refuse("needs a plain number, as the math module does. Use NumPy's or PyTorch's functions")

    def where(self, condition: Any, other: Any) -> "Element":
        return self.script.call("where", condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., "Element"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self.script.call, name, self)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **named: Any) -> "Element":
        return self.script.call(function.__name__ if method == "__call__" else method, *operands, **named)

    def __array_function__(self, function: Any, types: Any, operands: Sequence[Any], named: Any) -> "Element":
        return self.script.call(function.__name__, *operands, **named)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> "Element":
        named = kwargs or {}
        owners = [each for each in (*args, *named.values()) if isinstance(each, Element)]
        if not owners:
            raise CastironError(
                f"An epilogue uses {function.__name__}, which is not one of the functions that can be fused."
            )
        return owners[0].script.call(function.__name__, *args, **named)


def as_text(argument: str, function: Any, constants: list[float]) -> str:
    """A function is called anew each time, as what it refers to may have changed. Its numbers join `constants`."""
    if function is None:
        return ""
    if isinstance(function, str) and function in ACTIVATIONS:
        return f"{function} v0"
    if not callable(function):
        raise CastironError(
            f"{argument} must be a function, None or one of {', '.join(ACTIVATIONS)}, not {function!r:.40}."
        )
    script = _Script(argument, constants)
    script.call("float", function(Element(script, 0)))
    return "\n".join(script.lines)


def as_formula(text: str, constants: Sequence[float], gated: bool) -> Formula:
    """With `gated`, its result is multiplied by a second argument."""

    def epilogue(x: Expr, *factors: Expr) -> Expr:
        values: list[Any] = [x]

        def meaning(word: str) -> Any:
            listed = {"v": values, "#": constants}.get(word[0])
            return None if word == "None" else word if listed is None else listed[int(word[1:])]

        for line in text.splitlines():
            name, *words = line.split()
            named = {key: meaning(word) for key, _, word in (each.partition("=") for each in words if "=" in each)}
            try:
                values.append(FUNCTIONS[name](*(meaning(word) for word in words if "=" not in word), **named))
            except (TypeError, ValueError) as error:
                raise CastironError(f"An epilogue calls {name} with arguments that cannot be fused: {error}.") from None
        result = values[-1] if isinstance(values[-1], Expr) else FUNCTIONS["zeros_like"](x) + values[-1]
        return functools.reduce(operator.mul, factors, result)

    return trace_anew(epilogue, 1 + gated)
