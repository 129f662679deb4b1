"""Run-time loops, branches and functions. Python's own loops and branches unroll while tracing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from castiron.backends.cpu.llvm.memory import Pointer, Variable
from castiron.backends.cpu.llvm.module import Module, body, define
from castiron.backends.cpu.llvm.values import ADDRESS, I8, I64, VOID, Index, Type, Value, first_lanes, invoke


@contextmanager
def when(condition: Value) -> Iterator[None]:
    traced = body()
    inside, after = traced.fresh(), traced.fresh()
    traced.lines.append(f"br {condition}, label {inside}, label {after}")
    traced.start_block(inside)
    yield
    traced.jump(after)
    traced.start_block(after)


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    traced = body()
    test = traced.fresh()
    traced.jump(test)
    traced.start_block(test)
    with when(condition()):
        yield
        traced.jump(test)
        traced.start_block(traced.fresh())


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """`range` at run time: the body of `for i in loop(n)` is traced once."""
    first, end = (0, start) if stop is None else (start, stop)
    counter = Variable(first)
    with repeat_while(lambda: counter.value < end):
        index = counter.value
        yield index
        counter.value = index + step


def vectors(count: int, lanes: int) -> Iterator[tuple[Index, Value | None]]:
    """Walk `count` elements a vector at a time. Gives each offset, and a mask for a partial last vector."""
    whole = count - count % lanes
    if whole:
        for offset in loop(0, whole, lanes):
            yield offset, None
    if whole < count:
        yield whole, first_lanes(count - whole, lanes)


def specialize(value: Value, cases: Iterable[int]) -> Iterator[int]:
    """Trace the loop's body once for each case, and run the one that `value` equals."""
    for case in cases:
        with when(value.eq(case)):
            yield case


def subroutine(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function`, whose arguments are pointers and values, once instead of at every call."""
    names: list[str] = []

    def caller(*arguments: Pointer | Index) -> None:
        passed = [a.address if isinstance(a, Pointer) else a if isinstance(a, Value) else I64(a) for a in arguments]
        if not names:
            module = body().module
            formal = [Value(each.type, f"%a{i}") for i, each in enumerate(passed)]
            names.append(f"@{function.__name__}.{len(module.definitions)}")
            with define(module, f"internal void {names[0]}({', '.join(map(str, formal))}) noinline", "ret void"):
                pairs = zip(formal, arguments, strict=True)
                function(*(Pointer(f, a.element) if isinstance(a, Pointer) else f for f, a in pairs))
        invoke(names[0], VOID, *passed)

    return caller


@contextmanager
def function(module: Module, name: str, result: Type, *arguments: Type) -> Iterator[list[Value]]:
    """Trace a public function. Unless it leaves early, it returns zero or null."""
    formal = [Value(kind, f"%a{i}") for i, kind in enumerate(arguments)]
    with define(module, f"{result} @{name}({', '.join(map(str, formal))})", f"ret {result.nothing}"):
        yield formal


def leave(result: Value) -> None:
    traced = body()
    traced.lines.append(f"ret {result}")
    traced.start_block(traced.fresh())


@contextmanager
def entry_point(module: Module, name: str, pointers: int) -> Iterator[list[Pointer]]:
    """A function of byte pointers. It returns null, which makes it fit to start a thread."""
    with function(module, name, ADDRESS, *[ADDRESS] * pointers) as formal:
        yield [Pointer(each, I8) for each in formal]
