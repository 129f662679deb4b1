"""A kernel on a GPU, and how Triton's code takes its arguments."""

import ctypes
import functools
from itertools import accumulate
from typing import Any

import numpy as np

from castiron.backends.gpu.compiler import Binary, Routine
from castiron.backends.gpu.cuda.driver import Stream, check, cu
from castiron.backends.gpu.device import Matrix
from castiron.backends.gpu.source import ENTRY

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
        self._threads = 32 * routine.warps
        sizes = [size for kind in routine.types for size in ((_MAP_WORDS, 1, 1, 1, 1) if "<" in kind else (1,))]
        self._words = np.zeros(sum(sizes) + 2, np.int64)
        self._addresses = self._words.ctypes.data + 8 * np.array(list(accumulate([*sizes, 1], initial=0)))
        self._parameters: int = self._addresses.ctypes.data

    def prepare(self, settings: Any, programs: int, arguments: list[int | Matrix]) -> int:
        """Fills in a launch's or a node's settings. Gives the address of its arguments, until the next call."""
        words, layouts = list[int](), iter(self._binary.descriptors)
        for each in arguments:
            if isinstance(each, Matrix):
                layout = next(layouts)
                words += _tensor_map(each, layout["elem_size"], layout["swizzle"], *layout["block_size"])
                words += each.rows, each.columns, each.pitch, 1
            else:
                words.append(each)
        self._words[:-2] = words
        settings.gridDimX, settings.blockDimX, settings.sharedMemBytes = (
            programs,
            self._threads,
            self._binary.shared_bytes,
        )
        settings.gridDimY = settings.gridDimZ = settings.blockDimY = settings.blockDimZ = 1
        return self._parameters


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
