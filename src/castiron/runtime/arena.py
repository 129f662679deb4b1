"""The one allocation."""

import contextlib
import mmap

import numpy as np

from castiron.errors import CastironError
from castiron.ir.dtypes import Array
from castiron.passes.plan import Plan
from castiron.runtime.machine import available_memory, format_bytes

_HUGE_PAGE = 2 << 20


def check_fit(plan: Plan) -> None:
    available = available_memory()
    if plan.total_bytes > available:
        weights, cache = (format_bytes(len(plan.regions[name])) for name in ("weights", "state"))
        raise CastironError(
            f"This needs {format_bytes(plan.total_bytes)} of memory ({weights} of weights, {cache} of cache), and "
            f"{format_bytes(available)} is available. Try q8_0 weights, a shorter context or a smaller model."
        )


def allocate(plan: Plan) -> Array:
    """The plan's bytes, zeroed. A page takes memory once it is touched."""
    check_fit(plan)
    try:
        pages = mmap.mmap(-1, plan.total_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise CastironError(f"The system refused {format_bytes(plan.total_bytes)} of memory: {error}.") from error
    memory = np.frombuffer(pages, np.uint8)
    lead = -memory.ctypes.data % _HUGE_PAGE
    # The cache fills a little in many places, so huge pages would commit all of it at the first token.
    state = plan.regions["state"]
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has this advice, and not every build of it.
        pages.madvise(mmap.MADV_HUGEPAGE)
        pages.madvise(mmap.MADV_NOHUGEPAGE, lead + state.start // mmap.PAGESIZE * mmap.PAGESIZE, len(state))
    return memory[lead : lead + plan.total_bytes]
