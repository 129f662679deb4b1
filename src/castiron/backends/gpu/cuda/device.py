"""Loads kernels, launches them, and records them as graphs."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from castiron.backends import Capacity
from castiron.backends.gpu.compiler import Routine, build
from castiron.backends.gpu.cuda.arena import CudaArena
from castiron.backends.gpu.cuda.driver import Stream, check, cu
from castiron.backends.gpu.device import Call
from castiron.backends.gpu.source import ENTRY
from castiron.backends.gpu.target import Target
from castiron.errors import CastironError

_OLDEST = 80  # The first with bf16 products.
_RESERVE = 256 << 20  # For code, graphs, tensor descriptors, and a slice of a weight on its way in.
_WORKSPACE, _MOST_ARGUMENTS = 16 << 20, 4096


class _Function(NamedTuple):
    handle: Any
    threads: int
    shared_bytes: int
    workspace_bytes: int


class CudaDevice:
    def __init__(self, index: int) -> None:
        try:
            (status,) = cu.cuInit(0)
        except RuntimeError:  # What the bindings raise where there is no driver.
            raise CastironError("There is no NVIDIA driver here. Install one, or use the device cpu.") from None
        if status:
            raise CastironError(f"No NVIDIA GPU can be used here ({status.name}). Use the device cpu.")
        if index >= (count := check(cu.cuDeviceGetCount())):
            raise CastironError(f"There is no GPU {index}: this machine has {count}, numbered from 0.")
        self._device = check(cu.cuDeviceGet(index))
        self.name: str = check(cu.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"
        major, minor, processors, shared = (
            check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._device))
            for name in (*names, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        )
        self.target = Target(10 * major + minor, processors, shared)
        if 10 * major + minor < _OLDEST:
            raise CastironError(f"The {self.name} is too old: kernels need compute capability 8.0. Use the device cpu.")
        self._functions: dict[Routine, _Function] = {}
        self._words = np.zeros(_MOST_ARGUMENTS, np.int64)  # A 32-bit argument is the low half of its word.
        self._addresses = self._words.ctypes.data + 8 * np.arange(_MOST_ARGUMENTS)

    @cached_property
    def _stream(self) -> Stream:
        """Made on first use, as that takes a while and some of the GPU's memory."""
        return Stream(self._device)

    @cached_property
    def _workspace(self) -> CudaArena:
        return self.allocate(_WORKSPACE)

    @cached_property
    def _config(self) -> Any:
        config, overlap = cu.CUlaunchConfig(), cu.CUlaunchAttribute()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream = self._stream.handle
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        if self.target.overlaps_launches:
            config.attrs, config.numAttrs = [overlap], 1
        return config

    def capacity(self) -> Capacity:
        self._stream.enter()
        available, total = check(cu.cuMemGetInfo())
        return Capacity("GPU memory", total, available, _RESERVE)

    def allocate(self, size: int) -> CudaArena:
        return CudaArena(self._stream, size)

    def load(self, routines: Sequence[Routine]) -> list[_Function]:
        new = [each for each in dict.fromkeys(routines) if each not in self._functions]
        binaries = build(new, self.target)
        self._stream.enter()
        for routine, (shared_bytes, workspace_bytes, code) in zip(new, binaries, strict=True):
            module = check(cu.cuModuleLoadData(code))
            self._stream.release_with(self, cu.cuModuleUnload, module)
            handle = check(cu.cuModuleGetFunction(module, ENTRY.encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(handle, limit, shared_bytes))
            self._functions[routine] = _Function(handle, 32 * routine.warps, shared_bytes, workspace_bytes)
        return [self._functions[each] for each in routines]

    def launch(self, calls: Iterable[Call]) -> None:
        self._stream.enter()
        config, workspace, addresses = self._config, self._workspace.address, self._addresses.ctypes.data
        for function, programs, arguments in calls:
            assert programs * function.workspace_bytes <= _WORKSPACE
            self._words[: len(arguments) + 2] = *arguments, workspace, 0  # Triton adds these two.
            config.gridDimX, config.blockDimX, config.sharedMemBytes = programs, function.threads, function.shared_bytes
            check(cu.cuLaunchKernelEx(config, function.handle, addresses, 0))

    def _graph(self, fill: Callable[[], None]) -> Callable[[], None]:
        stream = self._stream
        self.launch(())  # Allocates now what the first launch would.
        check(cu.cuStreamBeginCapture(stream.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            fill()
        finally:
            graph = check(cu.cuStreamEndCapture(stream.handle))
        instance = check(cu.cuGraphInstantiate(graph, 0))
        check(cu.cuGraphDestroy(graph))

        def replay() -> None:
            stream.enter()
            check(cu.cuGraphLaunch(instance, stream.handle))

        stream.release_with(replay, cu.cuGraphExecDestroy, instance)
        return replay

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        return self._graph(lambda: self.launch(calls))

    def time(self, groups: Sequence[Sequence[Call]]) -> list[float]:
        """Within a graph, so that the host's pace does not count."""
        self._stream.enter()
        marks = [check(cu.cuEventCreate(0)) for _ in range(len(groups) + 1)]

        def fill() -> None:
            for mark, calls in zip(marks, [(), *groups], strict=True):
                self.launch(calls)
                check(
                    cu.cuEventRecordWithFlags(
                        mark, self._stream.handle, cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
                    )
                )

        replay = self._graph(fill)
        replay()
        self._stream.wait()
        seconds = [check(cu.cuEventElapsedTime(*pair)) / 1e3 for pair in pairwise(marks)]
        for mark in marks:
            check(cu.cuEventDestroy(mark))
        return seconds
