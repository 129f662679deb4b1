"""Runs the GPU's kernels on the host, a program at a time, for tests and debugging."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import Any

import numpy as np

from castiron.backends import Capacity
from castiron.backends.gpu.compiler import Routine
from castiron.backends.gpu.device import Call
from castiron.backends.gpu.target import Target
from castiron.backends.host import HostArena, HostBackend


def _taking_integers(routine: Routine) -> Routine:
    """The interpreter would take addresses only from PyTorch's tensors."""
    from triton.language import dtype

    header, body = routine.source.split("\n", 1)
    elements = {f"a{index}": kind[1:].replace("i", "int") for index, kind in enumerate(routine.types) if "*" in kind}
    casts = (
        f"    {name} = {name}.to(tl.int64).to(tl.pointer_type(tl.{dtype(kind).codegen_name()}))"
        for name, kind in elements.items()
    )
    return routine._replace(source="\n".join([header, *casts, body]))


class Interpreter:
    """It passes for a small H100."""

    name, target = "Triton's interpreter", Target(90, processors=4, shared_bytes=227 << 10, interpreted=True)

    def __init__(self) -> None:
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = replace(builder.options, sanitize_overflow=False)  # Half of its time, and Philox overflows.

    def capacity(self) -> Capacity:
        return HostBackend().capacity()

    def allocate(self, size: int) -> HostArena:
        return HostArena(size, range(0))

    def load(self, routines: Sequence[Routine]) -> list[Any]:
        return [_taking_integers(each).function() for each in routines]

    def launch(self, calls: Iterable[Call]) -> None:
        with np.errstate(all="ignore"):
            for function, programs, arguments in calls:
                function[(programs,)](*arguments)

    def record(self, calls: Iterable[Call]) -> Callable[[], None]:
        return partial(self.launch, list(calls))

    def time(self, groups: Sequence[Sequence[Call]]) -> list[float]:
        return [timeit(self.record(calls), number=1) for calls in groups]
