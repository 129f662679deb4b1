"""The cores and the memory that this process may use."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def _groups(controller: str) -> Iterator[Path]:
    """The control groups, of version 2 or 1, whose limits bind this process."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / (controllers and controller) / each for each in (own, *own.parents))


def _words(group: Path, *files: str) -> list[str]:
    return [word for name in files if (group / name).exists() for word in (group / name).read_text().split()]


def default_threads() -> int:
    """One for each physical core, within the affinity mask and any container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        siblings = {
            cpu: _words(_CPUS / f"cpu{cpu}/topology", "thread_siblings_list") for cpu in os.sched_getaffinity(0)
        }
        limits.append(len({tuple(words) or cpu for cpu, words in siblings.items()}))
    for group in _groups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def total_memory() -> int:
    """In bytes, within any container's limit."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    """In bytes, counting file pages that the system would give up."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each control group's limit, and what its processes hold."""
    for group in _groups("memory"):
        match _words(group, "memory.max", "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                words = _words(group, "memory.stat")
                counts = dict(zip(words[::2], words[1::2], strict=True))
                yield int(limit), int(counts.get("anon") or counts.get("total_rss") or 0)


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
