"""A kernel on a GPU, and how Triton's code takes its arguments."""

import ctypes
import functools
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from castiron.backends import Run
from castiron.backends.gpu.compiler import Binary, Routine
from castiron.backends.gpu.cuda.driver import Stream, check, cu
from castiron.backends.gpu.device import Call, Holes, Matrix
from castiron.backends.gpu.source import ENTRY
from castiron.ir.dtypes import Array

_MAP_WORDS = 16


class Function:
    """Arguments lie in 64-bit words, and a 32-bit one is the low half of its word.

    A descriptor is a tensor map, then the matrix's shape and strides. Last come two addresses that no kernel here uses.
    """

    def __init__(self, stream: Stream, routine: Routine, binary: Binary) -> None:
        module = check(cu.cuModuleLoadData(binary.code))
        stream.release_with(self, cu.cuModuleUnload, module)
        self.handle, self._binary = check(cu.cuModuleGetFunction(module, ENTRY.encode())), binary
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(self.handle, limit, binary.shared_bytes))
        self._threads, self._enter = 32 * routine.warps, stream.enter
        sizes = [(_MAP_WORDS, 1, 1, 1, 1) if "<" in kind else (1,) for kind in routine.types]
        self._starts = list(accumulate(map(sum, sizes), initial=0))  # Of each argument.
        self._offsets = 8 * np.array(list(accumulate([*chain.from_iterable(sizes), 1], initial=0)))
        described = (place for place, kind in enumerate(routine.types) if "<" in kind)
        self._layouts = dict(zip(described, binary.descriptors, strict=True))
        self._shared = Parameters(self._starts[-1] + 2, self._offsets)

    def _words(self, place: int, argument: int | Matrix) -> list[Any]:
        if not isinstance(argument, Matrix):
            return [argument]
        layout = self._layouts[place]
        return [*_tensor_map(argument, layout["elem_size"], layout["swizzle"], *layout["block_size"]), *argument[1:], 1]

    def prepare(self, settings: Any, call: Call, parameters: "Parameters | None" = None) -> int:
        """Fills in a launch's or a node's settings. Gives the address of its arguments, until the next call."""
        parameters = parameters or self._shared
        parameters.words[:-2] = [word for each in enumerate(call.arguments) for word in self._words(*each)]
        settings.gridDimX, settings.blockDimX = call.programs, self._threads
        settings.gridDimY = settings.gridDimZ = settings.blockDimY = settings.blockDimZ = 1
        settings.sharedMemBytes = self._binary.shared_bytes
        return parameters.address

    def template(self, call: Call, holes: Holes) -> Run:
        """All but the addresses is set out once. The kernel waits for the whole of the one before it."""
        config, parameters = cu.CUlaunchConfig(), Parameters(len(self._shared.words), self._offsets)
        self.prepare(config, call, parameters)
        plain = [(self._starts[place], index) for place, index in holes.items() if place not in self._layouts]
        matrices = [
            (place, index, each) for place, index in holes.items() if isinstance(each := call.arguments[place], Matrix)
        ]

        def launch(addresses: Sequence[int], stream: int) -> None:
            words, config.hStream = parameters.words, _stream(stream)
            for start, index in plain:
                words[start] = addresses[index]
            for place, index, matrix in matrices:
                self._enter()
                words[self._starts[place] : self._starts[place + 1]] = self._words(
                    place, Matrix(addresses[index], *matrix[1:])
                )
            if cu.cuLaunchKernelEx(config, self.handle, parameters.address, 0)[0]:
                self._enter()  # The GPU is nearly always the thread's own already.
                check(cu.cuLaunchKernelEx(config, self.handle, parameters.address, 0))

        return launch


class Parameters:
    """Arguments' words, and the table of their addresses that the driver takes."""

    def __init__(self, count: int, offsets: Array) -> None:
        self.words = (ctypes.c_int64 * count)()
        self._table = ctypes.addressof(self.words) + offsets
        self.address: int = self._table.ctypes.data


_stream = functools.lru_cache(64)(cu.CUstream)


@functools.lru_cache(4096)
def _tensor_map(matrix: Matrix, item_bytes: int, swizzle: int, block_rows: int, block_columns: int) -> tuple[int, ...]:
    encoded = cu.cuTensorMapEncodeTiled(
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item_bytes}"),  # It only copies.
        2,
        matrix.address,
        [cu.cuuint64_t(each) for each in (matrix.columns, matrix.rows)],
        [cu.cuuint64_t(matrix.pitch * item_bytes)],
        [cu.cuuint32_t(each) for each in (block_columns, block_rows)],
        [cu.cuuint32_t(1)] * 2,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle(swizzle),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return tuple((ctypes.c_int64 * _MAP_WORDS).from_address(check(encoded).getPtr()))
