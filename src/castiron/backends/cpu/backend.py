"""Lowers a schedule to native routines, and runs them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from castiron import formats
from castiron.backends import Arena, Limits, Run
from castiron.backends.cpu import jit, limits
from castiron.backends.cpu.frame import Routine
from castiron.backends.cpu.isa import Target
from castiron.backends.cpu.kernels import chain, skeleton_for
from castiron.backends.cpu.kernels.pack import loading_routine
from castiron.backends.cpu.team import Job, Team
from castiron.backends.host import HostBackend, HostExecutable
from castiron.backends.signature import Signature
from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dims import Sizes, concrete
from castiron.ir.dtypes import Array, DType
from castiron.ir.graph import Graph, Specs
from castiron.ir.schedule import Schedule


@dataclass(frozen=True)
class CpuBackend(HostBackend):
    target: Target
    threads: int

    @property
    def description(self) -> str:
        return f"CPU ({self.target.isa.name}, {self.threads} thread{'s' * (self.threads > 1)})"

    @property
    def kind(self) -> str:
        return self.target.isa.name

    def chains(self, first: Specs, second: Specs) -> bool:
        return chain.wins(first, second)

    def lower(self, schedule: Schedule, bounds: Sizes) -> Schedule:
        graph = Graph(dict(schedule.graph.buffers), schedule.graph.nodes)
        isa, specs = self.target.isa, graph.buffers
        layouts, kernels = {}, []
        for kernel in schedule.kernels:
            skeleton = skeleton_for(kernel)
            layouts.update({graph.owner(name): each for name, each in skeleton.layouts(isa, kernel, specs).items()})
            scratch = [
                BufferSpec(f"{kernel.name}_{name}", Role.SCRATCH, shape, dtype, specs[kernel.name].scope)
                for name, (shape, dtype) in skeleton.scratch(isa, kernel, specs).items()
            ]
            graph.declare(scratch)
            kernels.append(kernel._replace(scratch=tuple(spec.name for spec in scratch)))
        for name, spec in specs.items():
            if layout := layouts.get(graph.owner(name)):
                specs[name] = spec._replace(layout=layout)
        return Schedule(graph, kernels)

    def measure_limits(self, arena: Arena, weights: range, dtype: DType) -> Limits:
        library = jit.library(self.target)
        return limits.measure(library, Team(library, self.threads), arena.read(weights), dtype)

    def bind(self, schedule: Schedule, arena: Arena, offsets: Mapping[str, int], bounds: Sizes) -> "NativeProgram":
        return NativeProgram(self, schedule, arena, offsets, bounds)

    @cached_property
    def team(self) -> Team:
        """One for all its programs, since a second would spin on the cores that the first needs."""
        return Team(jit.library(self.target), self.threads)

    def load(self, schedule: Schedule, bounds: Sizes, names: Sequence[str]) -> Callable[[Sizes], Run]:
        team, keys = self.team, [*names, *bounds]
        job, firsts = _job(jit.library(self.target), schedule, dict.fromkeys(keys, 0), self.threads)

        def at(sizes: Sizes) -> Run:
            numbers = [sizes[dim] for dim in bounds]

            def run(addresses: Sequence[int], stream: int) -> None:
                with team.turn:
                    job.values[: len(keys)] = [*addresses, *numbers]
                    team.run(job, 0, firsts[-1])

            return run

        return at


def _job(library: jit.Library, schedule: Schedule, values: Mapping[object, int], threads: int) -> tuple[Job, list[int]]:
    """`values` has the buffers' and the sizes', which keep their order. Also gives each kernel's first launch."""
    values = {**values, **{node.op.site: node.op.site for node in schedule.graph.nodes if node.op.site is not None}}
    slots, routines = {key: slot for slot, key in enumerate(values)}, dict[Signature, list[int]]()
    launches, firsts = list[tuple[int, list[int]]](), [0]
    for kernel in schedule.kernels:
        signature, arguments = Signature.of(kernel, schedule.graph.buffers)
        if not (found := routines.get(signature)):
            phases = (Routine(each, signature) for each in skeleton_for(kernel).phases)
            found = routines[signature] = [library.address(each.identity, each.trace) for each in phases]
        launches += [(routine, [slots[each] for each in arguments]) for routine in found]
        firsts.append(len(launches))
    return Job(launches, np.array(list(values.values()), np.int64), threads), firsts


class NativeProgram(HostExecutable):
    def __init__(
        self, backend: CpuBackend, schedule: Schedule, arena: Arena, offsets: Mapping[str, int], bounds: Sizes
    ) -> None:
        self._specs, self._arena, self._offsets = schedule.graph.buffers, arena, offsets
        self._library = jit.library(backend.target)
        self._team = backend.team
        self._packers: dict[Routine, Job] = {}
        values: dict[object, int] = {name: arena.address + offset for name, offset in offsets.items()}
        values.update(bounds.items())
        self._slots = {key: slot for slot, key in enumerate(values)}
        self._job, self._first_launch = _job(self._library, schedule, values, backend.threads)

    def store(self, name: str, values: Array, first_row: int) -> None:
        spec = self._specs[name]
        offset = self._offsets[name] + spec.dtype.nbytes(first_row * math.prod(concrete(spec.shape[1:], {})))
        if spec.layout is None:
            self._arena.write(offset, formats.converted(values, spec.dtype))
            return
        transposed = values.strides[1] != values.itemsize
        routine = loading_routine(formats.dtype_of(values), transposed, spec)
        if routine not in self._packers:
            address = self._library.address(routine.identity, routine.trace)
            self._packers[routine] = Job([(address, range(5))], np.zeros(5, np.int64), self._team.threads)
        job, (rows, columns) = self._packers[routine], values.shape
        target = self._arena.address + offset
        job.values[:] = values.ctypes.data, target, rows, columns, values.strides[transposed] // values.itemsize
        self._team.run(job, 0, 1)

    def run(self, sizes: Sizes, kernels: range) -> None:
        for dim, size in sizes.items():
            self._job.values[self._slots[dim]] = size
        with self._team.turn:
            self._team.run(self._job, self._first_launch[kernels.start], self._first_launch[kernels.stop])
