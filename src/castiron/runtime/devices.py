"""Chooses a back end."""

import contextlib
import os
import re
from importlib.util import find_spec
from typing import TYPE_CHECKING

from castiron.backends import Backend
from castiron.errors import CastironError, require_integer
from castiron.machine import default_threads

if TYPE_CHECKING:
    from castiron.backends.gpu.device import Device

MAX_THREADS = 1024


def open_backend(device: str, threads: int | None) -> Backend:
    count = default_threads() if threads is None else require_integer("threads", threads, 1, MAX_THREADS)
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device == "auto":
        device = os.environ.get("CASTIRON_DEVICE") or device
    if device == "auto" and not interpreted:
        with contextlib.suppress(CastironError):
            backend = _open_gpu(0, interpreted)
            backend.capacity()  # Fails if other programs have taken the whole GPU.
            return backend
    if device in ("auto", "cpu"):
        from castiron.backends.cpu.backend import CpuBackend
        from castiron.backends.cpu.isa import host_target

        return CpuBackend(host_target(), count)
    if gpu := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", str(device)):
        return _open_gpu(int(gpu[1] or 0), interpreted)
    if device == "reference":
        from castiron.backends.reference import ReferenceBackend

        return ReferenceBackend()
    raise CastironError(f"There is no device {device!r}. Choose auto, cpu, cuda, cuda:N or reference.")


def backend_for_planning(kind: str) -> Backend:
    """One of this `Backend.kind`. This CPU need not be able to run it."""
    from castiron.backends.cpu.backend import CpuBackend
    from castiron.backends.cpu.isa import ISAS, least_target

    return CpuBackend(least_target(ISAS[kind]), 1) if kind in ISAS else open_backend(kind, 1)


def _open_gpu(index: int, interpreted: bool) -> Backend:
    if not all(map(find_spec, ("triton", "cuda", "cuda.bindings"))):
        raise CastironError("A GPU needs the gpu extra. In Castiron's folder, run: pip install '.[gpu]'")
    if interpreted:
        from castiron.backends.gpu.interpreter import Interpreter

        device: Device = Interpreter()
    else:
        from castiron.backends.gpu.cuda.device import CudaDevice

        device = CudaDevice(index)
    from castiron.backends.gpu.backend import GpuBackend

    return GpuBackend(device)
