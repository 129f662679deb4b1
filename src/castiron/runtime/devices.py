"""Chooses a back end."""

from castiron.backends import Backend
from castiron.errors import CastironError, require_integer
from castiron.runtime.machine import default_threads

MAX_THREADS = 1024


def open_backend(device: str, threads: int | None) -> Backend:
    count = default_threads() if threads is None else require_integer("threads", threads, 1, MAX_THREADS)
    if device in ("auto", "cpu"):
        from castiron.backends.cpu.backend import CpuBackend
        from castiron.backends.cpu.isa import host_target

        return CpuBackend(host_target(), count)
    if device == "reference":
        from castiron.backends.reference import ReferenceBackend

        return ReferenceBackend()
    raise CastironError(f"There is no device {device!r}. Choose auto, cpu or reference.")
