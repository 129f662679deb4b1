"""Times rivals in turns, so that a machine whose speed drifts treats them alike."""

import multiprocessing
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

Timer = Callable[[], float]  # Does the work once and returns its seconds. It uses no CPU between calls.
Setup = AbstractContextManager[Timer]


def alternate(sides: Mapping[str, Sequence[Setup]], rounds: int) -> dict[str, list[float]]:
    """Each side's seconds in each round. A side with several setups is judged by the one with the best median."""
    with ExitStack() as stack:
        timers = [(name, stack.enter_context(setup)) for name, setups in sides.items() for setup in setups]
        for _, timer in timers:
            timer()  # Warm up.
        turns = [(name, timer, list[float]()) for name, timer in timers]
        for index in range(rounds):
            for _, timer, seconds in turns[:: -1 if index % 2 else 1]:  # Back and forth, to cancel a steady drift.
                seconds.append(timer())
    best: dict[str, list[float]] = {}
    for name, _, seconds in turns:
        best[name] = min(best.get(name, seconds), seconds, key=statistics.median)
    return best


class Worker:
    """A timer in another process. It is suspended between calls, so its threads cannot spin on a rival's cores."""

    def __init__(self, name: str, process: psutil.Process, pipe: Connection, repeats: int) -> None:
        self._name, self._process, self._pipe, self._repeats = name, process, pipe, repeats
        self._ready = False

    def wait(self) -> "Worker":
        """Until it has set up. Several can do that side by side."""
        self._ready = self._ready or self._answer()
        return self

    def __call__(self) -> float:
        return self._ask(self._repeats)

    def device_bytes(self) -> int:
        """What its timer's `device_bytes` says."""
        return self._ask("device_bytes")

    def _ask(self, request: int | str) -> Any:
        self.wait()._process.resume()
        self._pipe.send(request)
        return self._answer()

    def peak_bytes(self) -> int:
        """The most resident memory that it has had, without its subprocesses. Only on Linux."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    def _answer(self) -> Any:
        try:
            value = self._pipe.recv()
        except EOFError:
            raise RuntimeError(f"The process for {self._name} ended early; see its error above.") from None
        self._process.suspend()
        return value


@contextmanager
def isolated(
    make_timer: Callable[..., Timer], *arguments: Any, repeats: int = 1, wait: bool = True
) -> Iterator[Worker]:
    """`make_timer(*arguments)` in a process of its own. Each call gives the median of `repeats`."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=_serve, args=(far, make_timer, arguments))
    process.start()
    far.close()
    try:
        worker = Worker(f"{make_timer.__module__}.{make_timer.__name__}", psutil.Process(process.pid), near, repeats)
        yield worker.wait() if wait else worker
    finally:
        process.kill()
        process.join()


def _serve(pipe: Connection, make_timer: Callable[..., Timer], arguments: Sequence[Any]) -> None:
    timer = make_timer(*arguments)
    pipe.send("ready")
    while request := pipe.recv():
        pipe.send(
            getattr(timer, request) if isinstance(request, str) else statistics.median(timer() for _ in range(request))
        )


def time_first_byte(command: Sequence[str], environment: Mapping[str, str] | None = None) -> float:
    """Seconds from starting a process to its first output. Returns only once the process has ended."""
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment) as process:
            assert process.stdout
            first = process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
        if process.returncode or not first:
            errors.seek(0)
            raise RuntimeError(f"{command[0]} failed or printed nothing:\n{errors.read()}")
    return seconds
