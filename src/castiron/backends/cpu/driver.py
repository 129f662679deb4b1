"""The generated code that runs a job's routines on a team of threads.

Each thread has its own share of a routine's tasks, and takes from the others' shares once that is done. Threads
wait for tasks to end, not for each other to arrive, so a worker that is asleep or late only does less.
"""

from collections.abc import Callable
from enum import IntEnum

from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.llvm import (
    ADDRESS,
    I32,
    I64,
    VOID,
    Module,
    Pointer,
    Value,
    Variable,
    call,
    entry_point,
    invoke,
    loop,
    repeat_while,
    select,
    stack,
    when,
)  # fmt: skip
from castiron.ir.dims import round_up

_SPINS = 2000  # Checks before a waiting thread starts to yield its core: a few microseconds.
_PATIENCE = _SPINS + 4000  # Checks before an idle worker sleeps: about a millisecond, which bridges two steps.


class TeamWord(IntEnum):
    """Indices into a team's i64 words. Words that different threads write lie in different cache lines."""

    THREADS = 0
    JOB = 1
    STOP = 2
    GATE = 3  # Counts up, and is odd while a job is open.
    SLEEPERS = 16
    HIRED = 17  # Gives each worker its number.
    INSIDE = 32  # Workers that may be looking at the job.
    MUTEX = 48
    CONDITION = 64
    END = 80


class JobWord(IntEnum):
    VALUES = 0
    LAUNCHES = 1  # Pairs of addresses: a routine and its slots.
    FIRST = 2
    STOP = 3
    COUNTERS = 4  # i64 [threads + 1, STRIDE]: the tasks claimed from each share, then those finished.
    STRIDE = 5
    END = 6


def counter_stride(launches: int) -> int:
    """Keeps each thread's counters in cache lines of their own."""
    return round_up(launches, 16) + 16


def _follow(words: Pointer, index: Value | int) -> Pointer:
    return Pointer(words.cast(ADDRESS)[index], I64)


def _wait(unmet: Callable[[], Value], patience: int = 2**62) -> None:
    checks = Variable(0)
    with repeat_while(lambda: unmet() & (checks.value < patience)):
        checks.value += 1
        with when(checks.value > _SPINS):
            call("sched_yield", I32)


def _pthread(function: str, team: Pointer, *words: TeamWord) -> None:
    call(f"pthread_{function}", I32, *((team + word).address for word in words))


def _launch(team: Pointer, job: Pointer, index: Value, thread: Value) -> None:
    threads, stride = team[TeamWord.THREADS], job[JobWord.STRIDE]
    launch, counters = _follow(job, JobWord.LAUNCHES) + 2 * index, _follow(job, JobWord.COUNTERS) + index
    finished, task = counters + threads * stride, stack(I64, 2)

    def perform(number: Value | int) -> None:
        task[0] = number
        arguments = _follow(job, JobWord.VALUES), _follow(launch, 1), task
        invoke(_follow(launch, 0).address.name, VOID, *(each.address for each in arguments))

    perform(2**62)  # No such task, so this only counts them.
    count = task[1]
    for turn in loop(threads):
        with when(turn.eq(0) | (finished.atomic_load() < count)):
            owner = (thread + turn) % threads
            first, stop = ((count * share + threads - 1) // threads for share in (owner, owner + 1))
            claimed, done = counters + owner * stride, Variable(0)
            following = Variable(first + claimed.atomic_load())
            with repeat_while(lambda: following.value < stop):  # noqa: B023
                number = first + claimed.atomic("add", 1)
                with when(number < stop):
                    perform(number)
                    done.value += 1
                following.value = number + 1
            with when(done.value > 0):
                finished.atomic("add", done.value)
    _wait(lambda: finished.atomic_load() < count)


def _work(team: Pointer, thread: Value) -> None:
    job = _follow(team, TeamWord.JOB)
    for index in loop(job[JobWord.FIRST], job[JobWord.STOP]):
        _launch(team, job, index, thread)


def _wake(team: Pointer) -> None:
    with when((team + TeamWord.SLEEPERS).atomic_load() > 0):
        _pthread("mutex_lock", team, TeamWord.MUTEX)
        _pthread("cond_broadcast", team, TeamWord.CONDITION)
        _pthread("mutex_unlock", team, TeamWord.MUTEX)


def trace_run(module: Module, name: str, isa: Isa) -> None:
    """`run(team, job)`: the calling thread works as number 0, and returns when the job is done."""
    with entry_point(module, name, 2) as arguments:
        team, job = (each.cast(I64) for each in arguments)
        for share in loop(team[TeamWord.THREADS] + 1):
            for index in loop(job[JobWord.FIRST], job[JobWord.STOP]):
                _follow(job, JobWord.COUNTERS)[share * job[JobWord.STRIDE] + index] = 0
        team.cast(ADDRESS)[TeamWord.JOB] = job.address
        (team + TeamWord.GATE).atomic("add", 1)
        _wake(team)
        _work(team, I64(0))
        (team + TeamWord.GATE).atomic("add", 1)
        _wait(lambda: (team + TeamWord.INSIDE).atomic_load() > 0)


def trace_worker(module: Module, name: str, isa: Isa) -> None:
    """`worker(team)`: a thread's whole life."""
    with entry_point(module, name, 1) as (argument,):
        team = argument.cast(I64)
        gate, stop, inside, sleepers = (
            team + word for word in (TeamWord.GATE, TeamWord.STOP, TeamWord.INSIDE, TeamWord.SLEEPERS)
        )
        thread, served = (team + TeamWord.HIRED).atomic("add", 1) + 1, Variable(0)

        def idle() -> Value:
            return (gate.atomic_load() <= served.value) & stop.atomic_load().eq(0)

        with repeat_while(lambda: stop.atomic_load().eq(0)):
            _wait(idle, _PATIENCE)
            with when(idle()):
                _pthread("mutex_lock", team, TeamWord.MUTEX)
                sleepers.atomic("add", 1)
                with repeat_while(idle):
                    _pthread("cond_wait", team, TeamWord.CONDITION, TeamWord.MUTEX)
                sleepers.atomic("sub", 1)
                _pthread("mutex_unlock", team, TeamWord.MUTEX)
            inside.atomic("add", 1)
            current = gate.atomic_load()
            is_open = (current & 1).eq(1)
            with when(is_open & (current > served.value)):
                _work(team, thread)
            inside.atomic("sub", 1)
            served.value = select(is_open, current + 1, current)


def trace_dismiss(module: Module, name: str, isa: Isa) -> None:
    """`dismiss(team)`: makes every worker return."""
    with entry_point(module, name, 1) as (argument,):
        team = argument.cast(I64)
        (team + TeamWord.STOP).atomic("xchg", 1)
        _wake(team)
