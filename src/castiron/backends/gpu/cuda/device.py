"""Finds a GPU, and loads and launches kernels on it."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from castiron.backends import Capacity, Run
from castiron.backends.gpu.compiler import Routine, build
from castiron.backends.gpu.cuda.arena import CudaArena
from castiron.backends.gpu.cuda.driver import Stream, check, cu
from castiron.backends.gpu.cuda.function import Function
from castiron.backends.gpu.cuda.graph import Graph
from castiron.backends.gpu.device import Call, Holes
from castiron.backends.gpu.target import Target
from castiron.errors import CastironError

_OLDEST_DRIVER = 12080  # CUDA 12.8.
_OLDEST = 80  # The first with bf16 products.
_RESERVE = 256 << 20  # For code, graphs, and a slice of a weight on its way in.


class CudaDevice:
    def __init__(self, index: int) -> None:
        try:
            (status,) = cu.cuInit(0)
        except RuntimeError:  # What the bindings raise where there is no driver.
            raise CastironError("There is no NVIDIA driver here. Install one, or use the device cpu.") from None
        if status:
            raise CastironError(f"No NVIDIA GPU can be used here ({status.name}). Use the device cpu.")
        if (version := check(cu.cuDriverGetVersion())) < _OLDEST_DRIVER:
            found = f"{version // 1000}.{version % 1000 // 10}"
            raise CastironError(
                f"The NVIDIA driver is for CUDA {found}. Update it to 570 or later, or use the device cpu."
            )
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
        self._functions: dict[Routine, Function] = {}

    @cached_property
    def _stream(self) -> Stream:
        """Made on first use, as that takes a while and some of the GPU's memory."""
        return Stream(self._device)

    @cached_property
    def _config(self) -> Any:
        config, overlap = cu.CUlaunchConfig(), cu.CUlaunchAttribute()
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

    def load(self, routines: Sequence[Routine]) -> list[Function]:
        new = [each for each in dict.fromkeys(routines) if each not in self._functions]
        binaries = build(new, self.target)
        self._stream.enter()
        self._functions |= {
            each: Function(self._stream, each, binary) for each, binary in zip(new, binaries, strict=True)
        }
        return [self._functions[each] for each in routines]

    def launch(self, calls: Iterable[Call]) -> None:
        self._stream.enter()
        for call in calls:
            check(cu.cuLaunchKernelEx(self._config, call.function.handle, call.function.prepare(self._config, call), 0))

    def template(self, calls: Sequence[tuple[Call, Holes]]) -> Run:
        launches, turn = [call.function.template(call, holes) for call, holes in calls], threading.Lock()

        def run(addresses: Sequence[int], stream: int) -> None:
            with turn:
                for launch in launches:
                    launch(addresses, stream)

        return run

    def _add(self, graph: Graph, calls: Iterable[Call]) -> None:
        for call in calls:
            settings = cu.CUDA_KERNEL_NODE_PARAMS()
            settings.func, settings.kernelParams = call.function.handle, call.function.prepare(settings, call)
            graph.add_kernel(settings, self.target.overlaps_launches)

    def record(self, calls: Iterable[Call]) -> Callable[[], None]:
        self._add(graph := Graph(self._stream), calls)
        return graph.replay

    def time(self, groups: Sequence[Sequence[Call]]) -> list[float]:
        """Within a graph, so that the host's pace does not count."""
        graph, marks = Graph(self._stream), []
        for calls in [(), *groups]:
            self._add(graph, calls)
            marks.append(graph.add_mark())
        graph.replay()
        self._stream.wait()
        return [check(cu.cuEventElapsedTime(*pair)) / 1e3 for pair in pairwise(marks)]
