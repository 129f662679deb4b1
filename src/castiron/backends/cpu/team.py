"""The threads that run compiled routines, and the jobs that they are given."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from castiron.backends.cpu import driver
from castiron.backends.cpu.driver import JobWord, TeamWord
from castiron.backends.cpu.jit import Library, Tracer
from castiron.errors import CastironError
from castiron.ir.dtypes import Array

_libc = ctypes.CDLL(None)
STACK_BYTES = 8 << 20  # Kernels keep their tiles there, and some systems give threads far less.


class Job:
    """Routines in order, each with the indices of its arguments in `values`."""

    def __init__(self, launches: Sequence[tuple[int, Sequence[int]]], values: Array, threads: int) -> None:
        self.values = values
        self._slots = np.array([slot for _, slots in launches for slot in slots], np.int64)
        self._launches = np.array([(routine, len(slots)) for routine, slots in launches], np.int64).reshape(-1, 2)
        counts = self._launches[:, 1]
        counts[:] = self._slots.ctypes.data + 8 * (counts.cumsum() - counts)
        self._counters = np.zeros((threads + 1, driver.counter_stride(len(launches))), np.int64)
        self.words = (ctypes.c_int64 * JobWord.END)()
        self.words[JobWord.VALUES] = values.ctypes.data
        self.words[JobWord.LAUNCHES] = self._launches.ctypes.data
        self.words[JobWord.COUNTERS] = self._counters.ctypes.data
        self.words[JobWord.STRIDE] = self._counters.shape[1]


class Team:
    """The calling thread and `threads - 1` workers, which end with this object. One job runs at a time."""

    def __init__(self, library: Library, threads: int) -> None:
        def address(trace: Tracer) -> int:
            return library.address(trace.__name__, trace)

        self.threads = threads
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address(driver.trace_run))
        self._dismiss = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address(driver.trace_dismiss))
        self._worker = ctypes.c_void_p(address(driver.trace_worker))
        self._hire()

    def _hire(self) -> None:
        self._process = os.getpid()
        self._turn = threading.Lock()
        self._words = words = (ctypes.c_int64 * TeamWord.END)()
        words[TeamWord.THREADS] = self.threads
        _libc.pthread_mutex_init(ctypes.byref(words, 8 * TeamWord.MUTEX), None)
        _libc.pthread_cond_init(ctypes.byref(words, 8 * TeamWord.CONDITION), None)
        workers: list[ctypes.c_void_p] = []
        weakref.finalize(self, _disband, self._dismiss, words, workers, self._process)
        attributes = (ctypes.c_int64 * 16)()
        _libc.pthread_attr_init(attributes)
        _libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(STACK_BYTES))
        for _ in range(self.threads - 1):
            handle = ctypes.c_void_p()
            if error := _libc.pthread_create(ctypes.byref(handle), attributes, self._worker, words):
                raise CastironError(f"Cannot start {self.threads} threads ({os.strerror(error)}). Ask for fewer.")
            workers.append(handle)

    def _outlive_fork(self) -> None:
        if self._process != os.getpid():  # Its threads are gone, with any that had the turn.
            self._hire()

    @property
    def turn(self) -> threading.Lock:
        """For callers that share the team."""
        self._outlive_fork()
        return self._turn

    def run(self, job: Job, first: int, stop: int) -> None:
        self._outlive_fork()
        job.words[JobWord.FIRST], job.words[JobWord.STOP] = first, stop
        self._run(self._words, job.words)


def _disband(dismiss: Callable[[object], None], words: object, workers: list[ctypes.c_void_p], process: int) -> None:
    if process == os.getpid():
        dismiss(words)
        for handle in workers:
            _libc.pthread_join(handle, None)
