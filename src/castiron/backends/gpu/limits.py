"""Kernels that do nothing but read, or nothing but multiply: the ceilings that others are judged against."""

from castiron.backends import Arena, Limits
from castiron.backends.gpu.device import Device
from castiron.backends.gpu.frame import Launch, Tasks, masked_load, number
from castiron.backends.gpu.instructions import HASTY
from castiron.backends.gpu.launcher import Launcher, Values
from castiron.backends.gpu.maths import dot, narrow
from castiron.backends.gpu.source import Variable, argument, loop, tl
from castiron.backends.gpu.target import Target
from castiron.ir.dtypes import BF16, F16, F32, DType

_WORDS, _SIDE, _STEPS = 4096, 128, 512


def _read(tasks: Tasks) -> None:
    for task in tasks():
        words = task.to(tl.int64) * _WORDS + tl.arange(0, _WORDS)
        total = tl.sum(masked_load(argument("weights", "*i32") + words, words < number(0).to(tl.int64) * 16), 0)
        tl.store(argument("sink", "*i32"), total, total.eq(1))


def _multiply(tasks: Tasks, target: Target, dtype: DType) -> None:
    for task in tasks():
        indices = tl.arange(0, _SIDE)[:, None] * 64 + tl.arange(0, 64)[None, :] + task
        factor, sums = (
            narrow(target, tl.sin(indices.to(tl.float32)), dtype),
            Variable(tl.zeros([_SIDE] * 2, tl.float32)),
        )
        for _ in loop(0, _STEPS):
            sums.value = dot(target, dtype, factor, tl.trans(factor), sums.value)
        tl.store(argument("sink", "*i32"), tl.sum(sums.value).to(tl.int32))


def measure(device: Device, arena: Arena, weights: range, dtype: DType) -> Limits:
    launcher, sink, programs = Launcher(device), device.allocate(16), 12 * device.target.processors
    reading = Launch.of(_read, tasks=-(-len(weights) // (4 * _WORDS)), numbers=(len(weights) // 64,))
    multiplying = Launch.of(_multiply, device.target, F32 if dtype in (F32, F16) else BF16, tasks=programs, stages=2)
    launcher.load([reading, multiplying])
    values: Values = {"weights": arena.address + weights.start, "sink": sink.address, HASTY: 0}
    read, multiplied = (min(device.time([[launcher.call(each, values)]] * 5)) for each in (reading, multiplying))
    return Limits(len(weights) / read, 2 * _SIDE * _SIDE * 64 * _STEPS * programs / multiplied)
