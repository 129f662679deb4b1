"""Collects the LLVM IR that tracing produces, as text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

# Keep wide vectors whole on CPUs for which LLVM prefers narrow ones, and never turn a loop into a library call.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "no-builtins"'


@dataclass
class Module:
    """One future object file. Its functions may be given features beyond the target's, until `use_baseline`."""

    features: str | None = None
    tuning: str = "generic"
    definitions: list[str] = field(default_factory=list)
    declarations: dict[str, str] = field(default_factory=dict)
    group: str = "#0"  # The attributes of the functions that are defined next.

    def use_baseline(self) -> None:
        self.group = "#1"

    def constant(self, name: str, element: str, items: Sequence[str]) -> None:
        self.definitions.append(f"@{name} = constant [{len(items)} x {element}] [{', '.join(items)}], align 16")

    def __str__(self) -> str:
        own = "" if self.features is None else f'"target-features"="{self.features}" "tune-cpu"="{self.tuning}"'
        groups = f"attributes #0 = {{ {_ATTRIBUTES} {own} }}", f"attributes #1 = {{ {_ATTRIBUTES} }}"
        return "\n".join([*self.declarations.values(), *self.definitions, *groups])


@dataclass
class Body:
    """The function being traced."""

    module: Module
    slots: list[str] = field(default_factory=list)  # LLVM turns only the entry block's allocas into registers.
    lines: list[str] = field(default_factory=list)
    names: int = 0

    def fresh(self) -> str:
        self.names += 1
        return f"%v{self.names}"

    def assign(self, instruction: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def allocate(self, what: str) -> str:
        name = self.fresh()
        self.slots.append(f"{name} = alloca {what}")
        return name

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label[1:]}:")

    def jump(self, label: str) -> None:
        self.lines.append(f"br label {label}")


_body: ContextVar[Body] = ContextVar("body")


def body() -> Body:
    return _body.get()


@contextmanager
def define(module: Module, header: str, ending: str) -> Iterator[None]:
    """Make what is traced inside the block into one function of `module`."""
    traced = Body(module)
    token = _body.set(traced)
    try:
        yield
    finally:
        _body.reset(token)
    module.definitions.append(
        "\n".join([f"define {header} {module.group} {{", *traced.slots, *traced.lines, ending, "}"])
    )
