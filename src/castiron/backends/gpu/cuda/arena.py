"""An arena in a GPU's memory."""

import ctypes
import weakref
from collections.abc import Callable

import numpy as np

from castiron.backends.gpu.cuda.driver import Stream, check, cu
from castiron.ir.dtypes import Array


class _Pinned:
    """Host memory that the GPU can reach by itself, so that a copy makes nobody wait."""

    def __init__(self, stream: Stream, size: int) -> None:
        self._stream, self.address = stream, int(check(cu.cuMemAllocHost(max(size, 1))))
        self._done = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        stream.release_with(self, cu.cuMemFreeHost, self.address)
        stream.release_with(self, cu.cuEventDestroy, self._done)
        self.bytes: Array = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))

    def download(self, address: int, size: int) -> None:
        check(cu.cuMemcpyDtoHAsync(self.address, address, size, self._stream.handle))
        check(cu.cuEventRecord(self._done, self._stream.handle))

    def settled(self) -> Array:
        """Its bytes, once the last copy has ended."""
        check(cu.cuEventSynchronize(self._done))
        return self.bytes


class CudaArena:
    def __init__(self, stream: Stream, size: int) -> None:
        stream.enter()
        self._stream, self.address = stream, int(check(cu.cuMemAlloc(size)))
        stream.release_with(self, cu.cuMemFree, self.address)
        check(cu.cuMemsetD8Async(self.address, 0, size, stream.handle))
        self._spare: dict[int, list[_Pinned]] = {}  # By size.

    def window(self, span: range) -> Array:
        self._window_start, self._in_doubt = span.start, False  # A `send` that was interrupted leaves it so.
        self._window, self._sent = (np.zeros(len(span) // 8, np.int64) for _ in range(2))
        return self._window.view(np.uint8)

    def send(self) -> None:
        """Only what changed. In decode that is a few words, which travel within the command itself."""
        changed = np.arange(len(self._window)) if self._in_doubt else np.flatnonzero(self._window != self._sent)
        if len(changed):
            words, self._in_doubt = slice(int(changed[0]), int(changed[-1]) + 1), True
            self.write(self._window_start + 8 * words.start, self._window[words])
            self._sent[words], self._in_doubt = self._window[words], False

    def write(self, offset: int, data: Array) -> None:
        self._stream.enter()
        whole = np.ascontiguousarray(data)  # The driver has taken its own copy by the time that it returns.
        check(cu.cuMemcpyHtoDAsync(self.address + offset, whole.ctypes.data, whole.nbytes, self._stream.handle))

    def read(self, span: range) -> Array:
        self._stream.enter()
        data = np.empty(len(span), np.uint8)
        check(cu.cuMemcpyDtoHAsync(data.ctypes.data, self.address + span.start, len(span), self._stream.handle))
        self._stream.wait()
        return data

    def read_later(self, span: range) -> Callable[[], Array]:
        self._stream.enter()
        size = max(1 << len(span).bit_length(), 4096)
        spare = self._spare.setdefault(size, [])
        pinned = spare.pop() if spare else _Pinned(self._stream, size)
        pinned.download(self.address + span.start, len(span))

        def take() -> Array:
            return pinned.settled()[: len(span)].copy()

        weakref.finalize(take, spare.append, pinned).atexit = False
        return take

    def expect(self, offset: int | None) -> None:
        """All its memory is there from the start."""
