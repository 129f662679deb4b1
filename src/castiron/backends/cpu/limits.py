"""Routines that do nothing but read, or nothing but multiply: the ceilings that kernels are judged against."""

import time
from functools import reduce

import numpy as np

from castiron.backends import Limits
from castiron.backends.cpu.dots import BlockDot, PairDot, dot_for
from castiron.backends.cpu.frame import Frame, Phase, Routine
from castiron.backends.cpu.jit import Library
from castiron.backends.cpu.llvm import F32, I32, Value, Variable, fma, loop
from castiron.backends.cpu.team import Job, Team
from castiron.backends.signature import Form, Signature
from castiron.ir.dims import Dim
from castiron.ir.dtypes import Array, DType
from castiron.ir.schedule import Kernel

_TASKS, _TASK_BYTES, _TASK_ROUNDS = Dim("tasks"), 256 << 10, 20_000
_STREAMS = 4  # For each thread. One alone does not reach the limit.
_SECONDS = 0.25  # For each limit. The best pass counts.


def _leave(frame: Frame, values: list[Variable]) -> None:
    """Store a result, so that the work cannot be dropped."""
    frame["sink"].store(reduce(Value.__xor__, (each.value.view(I32) for each in values)))


def _read(frame: Frame) -> None:
    lanes, tasks, run = frame.isa.lanes, frame.size(_TASKS), _TASK_BYTES // 4 // _STREAMS
    for task in frame.tasks(tasks):
        seen = [Variable((I32 * lanes)(0)) for _ in range(_STREAMS)]
        for index in loop(task * run, (task + 1) * run, lanes):
            for stream, words in enumerate(seen):
                words.value ^= (frame["data"].cast(I32) + stream * run * tasks + index).load(lanes)
        _leave(frame, seen)


def _multiply(frame: Frame) -> None:
    isa, lanes, dot = frame.isa, frame.isa.lanes, dot_for(frame.isa, frame.forms["data"].dtype)
    kind = I32 if isinstance(dot, BlockDot) else F32
    step = isa.byte_dot(8).step if isinstance(dot, BlockDot) else isa.dot_bf16 if isinstance(dot, PairDot) else None
    for _ in frame.tasks(frame.size(_TASKS)):
        left, right, *starts = ((frame["data"].cast(kind) + i * lanes).load(lanes) for i in range(isa.accumulators + 2))
        sums = [Variable(start) for start in starts]
        for _ in loop(_TASK_ROUNDS):
            for total in sums:
                # Where it takes several instructions, a product of constants would leave the loop.
                factor = total.value if kind == I32 else left
                total.value = step(total.value, factor, right) if step else fma(left, right, total.value)
        _leave(frame, sums)


def measure(library: Library, team: Team, weights: Array, dtype: DType) -> Limits:
    def tasks_a_second(phase: Phase, data: Array, tasks: int) -> float:
        form, sink = Form((_TASKS,), dtype, None), np.zeros(64, np.int32)
        routine = Routine(phase, Signature(Kernel((), ("data",), ("sink",)), (("data", form), ("sink", form))))
        values = np.array([data.ctypes.data, sink.ctypes.data, tasks], np.int64)
        job = Job([(library.address(routine.identity, routine.trace), range(3))], values, team.threads)
        times = [time.perf_counter()]
        while times[-1] < times[0] + _SECONDS:
            team.run(job, 0, 1)
            times.append(time.perf_counter())
        return float(tasks / np.diff(times).min())

    isa, dot = library.target.isa, dot_for(library.target.isa, dtype)
    data = weights if len(weights) >= _TASK_BYTES else np.ones(_TASK_BYTES, np.uint8)
    operands = np.random.default_rng(0).uniform(0.5, 1, 1024).astype(np.float32)
    task_operations = 2 * min(dot.run, 4) * isa.lanes * isa.accumulators * _TASK_ROUNDS
    return Limits(
        bytes_a_second=tasks_a_second(_read, data, len(data) // _TASK_BYTES) * _TASK_BYTES,
        operations_a_second=tasks_a_second(_multiply, operands, 64 * team.threads) * task_operations,
    )
