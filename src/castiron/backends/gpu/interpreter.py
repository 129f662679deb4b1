"""Runs the GPU's kernels on the host, a program at a time, for tests and debugging."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import Any

import numpy as np

from castiron.backends import Capacity, Run
from castiron.backends.gpu.compiler import Routine
from castiron.backends.gpu.device import Call, Holes, Matrix
from castiron.backends.gpu.target import Target
from castiron.backends.host import HostArena, HostBackend


def _taking_integers(routine: Routine) -> Routine:
    """The interpreter would take addresses and descriptors only from PyTorch's tensors."""
    header, body = routine.source.split("\n", 1)
    lines = [header]
    for index, kind in enumerate(routine.types):
        if found := re.fullmatch(r"(?:\*|tensordesc<)(\w+)(\[.*\])?>?(?::\d+)?", kind):
            name, element = f"a{index}", found[1].replace("i", "int").replace("fp", "float").replace("bf", "bfloat")
            address = f"{name}{'[0]' if found[2] else ''}.to(tl.int64).to(tl.pointer_type(tl.{element}))"
            described = f"tl.make_tensor_descriptor({address}, [{name}[1], {name}[2]], [{name}[3], 1], {found[2]})"
            lines.append(f"    {name} = {described if found[2] else address}")
        elif kind == "i64":
            lines.append(f"    a{index} = tl.cast(a{index}, tl.int64)")
    return routine._replace(source="\n".join([*lines, body]))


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

    def template(self, calls: Sequence[tuple[Call, Holes]]) -> Run:
        def run(addresses: Sequence[int], stream: int) -> None:
            for call, holes in calls:
                arguments = list(call.arguments)
                for place, index in holes.items():
                    old = arguments[place]
                    arguments[place] = (
                        Matrix(addresses[index], *old[1:]) if isinstance(old, Matrix) else addresses[index]
                    )
                self.launch([call._replace(arguments=arguments)])

        return run

    def record(self, calls: Iterable[Call]) -> Callable[[], None]:
        return partial(self.launch, list(calls))

    def time(self, groups: Sequence[Sequence[Call]]) -> list[float]:
        return [timeit(self.record(calls), number=1) for calls in groups]
