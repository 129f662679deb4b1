"""What the back ends that work in the host's own memory share."""

import contextlib
import mmap
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from timeit import timeit

import numpy as np

from castiron.backends import Capacity, Traits
from castiron.errors import CastironError
from castiron.ir.dims import Sizes
from castiron.ir.dtypes import Array
from castiron.machine import available_memory, format_bytes, total_memory

HUGE_PAGE = 2 << 20
_SLOW_FAULT = 1e-3  # Seconds. The same bytes in small pages take about half of that.
_PATIENCE = 3


class HostArena:
    """A page takes memory once it is touched."""

    def __init__(self, size: int, sparse: range) -> None:
        try:
            self._pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise CastironError(f"The system refused {format_bytes(size)} of memory: {error}.") from error
        whole = np.frombuffer(self._pages, np.uint8)
        self._lead, self._sparse, self._slow_faults = -whole.ctypes.data % HUGE_PAGE, sparse, 0
        self._bytes: Array = whole[self._lead : self._lead + size]
        self.address: int = self._bytes.ctypes.data
        self._prefer_huge_pages()

    def read(self, span: range) -> Array:
        return self._bytes[span.start : span.stop]

    window = read

    def send(self) -> None:
        """The window is the arena's own bytes."""

    def write(self, offset: int, data: Array) -> None:
        self._bytes[offset : offset + data.nbytes].view(data.dtype).reshape(data.shape)[...] = data

    def read_later(self, span: range) -> Callable[[], Array]:
        return self.read(span).copy().view

    def expect(self, offset: int | None) -> None:
        """Touch the byte, and turn to small pages if huge ones prove slow to come by.

        A virtual machine that lends free memory to its host, or any whose memory is in fragments, takes several
        times as long over them. They speed decode by a few percent, which does not repay that wait.
        """
        if offset is None:
            self._prefer_huge_pages()
            return
        start = time.perf_counter()
        self._bytes[offset] = 0
        if time.perf_counter() - start > _SLOW_FAULT:
            self._slow_faults += 1
            if self._slow_faults == _PATIENCE:
                self._advise("MADV_NOHUGEPAGE", range(len(self._bytes)))

    def _prefer_huge_pages(self) -> None:
        """The system also merges the small pages that are in use already, in its own time."""
        self._advise("MADV_HUGEPAGE", range(len(self._bytes)))
        self._advise("MADV_NOHUGEPAGE", self._sparse)  # Huge pages would commit all of it at the first token.

    def _advise(self, advice: str, span: range) -> None:
        start = span.start - span.start % mmap.PAGESIZE
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has this advice, and not every build of it.
            self._pages.madvise(getattr(mmap, advice), self._lead + start, span.stop - start)


class HostBackend:
    traits = Traits()

    def capacity(self) -> Capacity:
        return Capacity("memory", total_memory(), available_memory())

    def allocate(self, size: int, sparse: range) -> HostArena:
        return HostArena(size, sparse)


class HostExecutable(ABC):
    @abstractmethod
    def run(self, sizes: Sizes, kernels: range) -> None: ...

    def time(self, sizes: Sizes, kernels: range) -> list[float]:
        return [timeit(lambda: self.run(sizes, range(index, index + 1)), number=1) for index in kernels]  # noqa: B023
