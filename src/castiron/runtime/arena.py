"""The one allocation."""

import contextlib
import mmap
import time

import numpy as np

from castiron.errors import CastironError
from castiron.ir.dtypes import Array
from castiron.passes.plan import Plan
from castiron.runtime.machine import available_memory, format_bytes

_HUGE_PAGE = 2 << 20
_SLOW_FAULT = 1e-3  # Seconds. The same bytes in small pages take about half of that.
_PATIENCE = 3


def describe_regions(plan: Plan) -> str:
    large = {name: len(span) for name, span in plan.regions.items() if 50 * len(span) > plan.total_bytes}
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in large.items())


def check_fit(plan: Plan) -> None:
    available = available_memory()
    if plan.total_bytes > available:
        raise CastironError(
            f"This needs {format_bytes(plan.total_bytes)} of memory ({describe_regions(plan)}), and "
            f"{format_bytes(available)} is available. Try q8_0 weights, a shorter context or a smaller model."
        )


class Arena:
    """The plan's bytes, zeroed. A page takes memory once it is touched."""

    def __init__(self, plan: Plan) -> None:
        check_fit(plan)
        try:
            self._pages = mmap.mmap(-1, plan.total_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise CastironError(f"The system refused {format_bytes(plan.total_bytes)} of memory: {error}.") from error
        whole = np.frombuffer(self._pages, np.uint8)
        self._lead = -whole.ctypes.data % _HUGE_PAGE
        self._cache = range(0) if plan.regions["gradients"] else plan.regions["state"]  # An optimiser uses all of its.
        self.memory: Array = whole[self._lead : self._lead + plan.total_bytes]
        self.prefer_huge_pages()
        self._slow_faults = 0

    def probe(self, offset: int) -> None:
        """Touch a byte that is about to be filled, and turn to small pages if huge ones prove slow to come by.

        A virtual machine that lends free memory to its host, or any whose memory is in fragments, takes several
        times as long over them. They speed decode by a few percent, which does not repay that wait.
        """
        start = time.perf_counter()
        self.memory[offset] = 0
        if time.perf_counter() - start > _SLOW_FAULT:
            self._slow_faults += 1
            if self._slow_faults == _PATIENCE:
                self._advise("MADV_NOHUGEPAGE", range(len(self.memory)))

    def prefer_huge_pages(self) -> None:
        """The system also merges the small pages that are in use already, in its own time."""
        self._advise("MADV_HUGEPAGE", range(len(self.memory)))
        # The cache fills a little in many places, so huge pages would commit all of it at the first token.
        self._advise("MADV_NOHUGEPAGE", self._cache)

    def _advise(self, advice: str, span: range) -> None:
        start = span.start - span.start % mmap.PAGESIZE
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has this advice, and not every build of it.
            self._pages.madvise(getattr(mmap, advice), self._lead + start, span.stop - start)
