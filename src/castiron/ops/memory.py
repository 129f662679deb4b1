"""The memory that a call needs beside its operands."""

import ctypes
import mmap
import threading

from castiron.backends.host import HostArena
from castiron.ops.library import Library

HUGE = 4 << 20
_KEPT_BYTES = 128 << 20  # On the host, new pages cost more than a small call does, so each thread keeps a workspace.
_kept = threading.local()
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def prefer_huge_pages(address: int, size: int) -> None:
    """In small pages, the first touch of a large result takes longer than a narrow MLP does."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        lead = -address % mmap.PAGESIZE
        _madvise(address + lead, size - lead, mmap.MADV_HUGEPAGE)


def workspace(library: Library, device: str, size: int) -> tuple[object, int]:
    """What owns it, and its address."""
    if device != "cpu":
        return (owner := library.new((size,), "uint8", device)), library.address(owner)
    held, arena = getattr(_kept, "workspace", (0, None))
    if arena is None or held < size:
        arena = HostArena(held := max(size, min(2 * held, _KEPT_BYTES)), range(0))
        if held <= _KEPT_BYTES:
            _kept.workspace = held, arena
    return arena, arena.address
