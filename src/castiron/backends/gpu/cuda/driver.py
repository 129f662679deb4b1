"""Calls to the driver, and a stream that any thread may use."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from castiron.errors import CastironError

cu: Any = driver


def check(result: tuple[Any, ...]) -> Any:
    """Every call returns its status first."""
    status, *values = result
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise CastironError("The GPU ran out of memory. Stop other programs that use it, or use the device cpu.")
    if status:
        raise CastironError(f"The GPU's driver reports {status.name}. Use the device cpu if this goes on.")
    return values[0] if len(values) == 1 else values


class Stream:
    def __init__(self, device: Any) -> None:
        self._context, self._process = check(cu.cuDevicePrimaryCtxRetain(device)), os.getpid()
        self.enter()
        self.handle = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.release_with(self, cu.cuStreamDestroy, self.handle)

    def enter(self) -> None:
        """Make this GPU the calling thread's."""
        if self._process != os.getpid():
            raise CastironError("A GPU cannot be used after a fork. Start the process with spawn, and load there.")
        check(cu.cuCtxSetCurrent(self._context))

    def wait(self) -> None:
        check(cu.cuStreamSynchronize(self.handle))

    def release_with(self, owner: object, release: Callable[[Any], object], handle: Any) -> None:
        weakref.finalize(owner, _release, self._context, self._process, release, handle).atexit = False


def _release(context: Any, process: int, release: Callable[[Any], object], handle: Any) -> None:
    """This can run in any thread, in the midst of its work on another GPU."""
    if process == os.getpid():
        cu.cuCtxPushCurrent(context)
        release(handle)
        cu.cuCtxPopCurrent()
