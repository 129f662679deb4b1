"""The exported functions that open, save and close a model."""

import mmap
from itertools import accumulate

from castiron.backends.cpu.driver import JobWord, TeamWord, counter_stride
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.isa.detection import can_run
from castiron.backends.cpu.llvm import (
    ADDRESS,
    BOOL,
    I8,
    I32,
    I64,
    VOID,
    Pointer,
    Value,
    Variable,
    call,
    function,
    intrinsic,
    invoke,
    leave,
    loop,
    maximum,
    select,
    stack,
    table,
    text,
    when,
)
from castiron.backends.cpu.team import STACK_BYTES
from castiron.backends.host import HUGE_PAGE
from castiron.checkpoints.writing import DRAFT_SUFFIX
from castiron.export.c.handle import DISMISS, WORKER, Error, Exports, Handle, Word, is_null, refuse
from castiron.export.c.weights_file import MAGIC, Header, trace_checksum
from castiron.ir.dims import round_up
from castiron.runtime.devices import MAX_THREADS

_NULL = ADDRESS.nothing
_LONGEST_PATH = 4096


def routine_name(number: int) -> str:
    return f"routine{number}"


class Lifetime:
    def __init__(self, exports: Exports, isa: Isa, export_id: int) -> None:
        self._exports, self._isa, self._id = exports, isa, export_id
        self._layout, self._launches = exports.layout, exports.launches
        # After a model's own words come the driver's values, the threads' handles and the driver's counters.
        self._handles = Word.END + len(self._launches.values)
        self._counters = round_up(self._handles + MAX_THREADS, 16)
        self._stride = counter_stride(len(self._launches.order))

    def define(self) -> None:
        exports, module, prefix = self._exports, self._exports.module, self._exports.prefix
        with function(module, f"{prefix}_try_open", I32, ADDRESS, I32, ADDRESS) as (path, threads, result):
            self._open(Pointer(path, I8), threads.to(I64), Pointer(result, ADDRESS))
        with function(module, f"{prefix}_open", ADDRESS, ADDRESS, I32) as arguments:
            invoke(f"@{prefix}_try_open", I32, *arguments, (model := stack(ADDRESS, 1)).address)
            leave(model[0])
        with function(module, f"{prefix}_error", ADDRESS, I32) as (code,):
            for error in Error:
                with when(code.eq(error.code)):
                    leave(text(error.value))
            leave(select(code.eq(0), text("No error."), text("Unknown error.")))
        with exports.method("arena", result=ADDRESS) as (handle, _):
            leave(handle.arena.address)
        with exports.method("save", ADDRESS) as (handle, (path,)):
            self._save(handle, Pointer(path, I8))
        with exports.method("close", result=VOID) as (handle, _):
            invoke(f"@{DISMISS}", ADDRESS, handle.team.address)
            for index in loop(handle.words[Word.WORKERS]):
                call("pthread_join", I32, handle.words[self._handles + index], _NULL)
            call("munmap", I32, handle.words.address, handle.words[Word.MAPPED_BYTES])

    def _open(self, path: Pointer, threads: Value, result: Pointer) -> None:
        refuse(is_null(result), Error.ARGUMENT)
        result[0] = _NULL
        refuse(is_null(path) | (threads < 0) | (threads > MAX_THREADS), Error.ARGUMENT)
        refuse(~can_run(self._isa), Error.CPU)
        threads = select(threads > 0, threads, _usable_processors())
        handle = self._allocate(threads)
        self._load(handle, path)
        self._hire(handle, threads)
        result[0] = handle.words.address

    def _allocate(self, threads: Value) -> Handle:
        own_bytes = 8 * (self._counters + (threads + 1) * self._stride)
        size, rights = own_bytes + HUGE_PAGE + self._layout.total_bytes, I32(mmap.PROT_READ | mmap.PROT_WRITE)
        start = call("mmap", ADDRESS, _NULL, size, rights, I32(mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), I32(-1), I64(0))
        refuse(start.as_integer().eq(-1), Error.MEMORY)
        handle = Handle(Pointer(start, I8), self._launches)
        words, job = handle.words, handle.job.cast(ADDRESS)
        words[Word.MAPPED_BYTES], words[Word.ARENA] = (
            size,
            (start.as_integer() + own_bytes + HUGE_PAGE - 1) & -HUGE_PAGE,
        )
        self._advise(handle, "MADV_HUGEPAGE", range(self._layout.total_bytes))
        self._advise(handle, "MADV_NOHUGEPAGE", self._layout.generation.region("state"))

        numbers, are_offsets = (table(I64, column) for column in zip(*self._launches.values, strict=True))
        for slot in loop(len(self._launches.values)):
            handle.values[slot] = numbers[slot] + are_offsets[slot] * words[Word.ARENA]
        job[JobWord.VALUES], job[JobWord.COUNTERS] = handle.values.address, (words + self._counters).address
        job[JobWord.LAUNCHES], handle.job[JobWord.STRIDE] = self._launch_table().address, self._stride
        handle.team[TeamWord.THREADS] = threads
        call("pthread_mutex_init", I32, (handle.team + TeamWord.MUTEX).address, _NULL)
        call("pthread_cond_init", I32, (handle.team + TeamWord.CONDITION).address, _NULL)
        return handle

    def _advise(self, handle: Handle, advice: str, span: range) -> None:
        start = span.start - span.start % HUGE_PAGE
        if hasattr(mmap, advice):
            call("madvise", I32, (handle.arena + start).address, I64(span.stop - start), I32(getattr(mmap, advice)))

    def _launch_table(self) -> Pointer:
        order = self._launches.order
        slots, firsts = table(I64, [slot for _, own in order for slot in own]), accumulate(len(own) for _, own in order)
        addresses = [
            (f"@{routine_name(number)}", f"getelementptr (i64, {slots.address}, i64 {end - len(own)})")
            for (number, own), end in zip(order, firsts, strict=True)
        ]
        return table(ADDRESS, [Value(ADDRESS, each) for pair in addresses for each in pair])

    def _load(self, handle: Handle, path: Pointer) -> None:
        file, header = call("fopen", ADDRESS, path.address, text("rb")), stack(I64, Header.END)
        refuse(is_null(Pointer(file, I8)), Error.FILE, lambda: self._exports.close(handle))

        def tidy() -> None:
            call("fclose", I32, file)
            self._exports.close(handle)

        refuse(~_transfer("fread", header, 8 * Header.END, file), Error.WRONG_WEIGHTS, tidy)
        refuse(header[Header.MAGIC].ne(MAGIC) | header[Header.EXPORT].ne(self._id), Error.WRONG_WEIGHTS, tidy)
        for span in self._layout.stored:
            refuse(~_transfer("fread", handle.arena + span.start, len(span), file), Error.DAMAGED_WEIGHTS, tidy)
        damaged = trace_checksum(handle.arena, self._layout.stored).ne(header[Header.CHECKSUM])
        refuse(damaged | (call("fgetc", I32, file) >= 0), Error.DAMAGED_WEIGHTS, tidy)
        call("fclose", I32, file)

    def _hire(self, handle: Handle, threads: Value) -> None:
        attributes, workers = stack(I64, 16).address, handle.words + Word.WORKERS
        call("pthread_attr_init", I32, attributes)
        call("pthread_attr_setstacksize", I32, attributes, I64(STACK_BYTES))
        for _ in loop(threads - 1):
            place, start = (handle.words + self._handles + workers[0]).address, Value(ADDRESS, f"@{WORKER}")
            workers[0] += call("pthread_create", I32, place, attributes, start, handle.team.address).eq(0).to(I64)
        call("pthread_attr_destroy", I32, attributes)
        refuse(workers[0] < threads - 1, Error.MEMORY, lambda: self._exports.close(handle))

    def _save(self, handle: Handle, path: Pointer) -> None:
        """Through a draft, so that a failure leaves the old file whole."""
        refuse(is_null(path), Error.ARGUMENT)
        refuse(call("strlen", I64, path.address) > _LONGEST_PATH, Error.FILE)
        draft, header = _draft_name(path, handle), stack(I64, Header.END)
        for index in range(Header.END):
            header[index] = {Header.MAGIC.value: MAGIC, Header.EXPORT.value: self._id}.get(index, 0)
        header[Header.CHECKSUM] = trace_checksum(handle.arena, self._layout.stored)
        file, whole = call("fopen", ADDRESS, draft, text("wb")), Variable(BOOL(True))
        refuse(is_null(Pointer(file, I8)), Error.FILE)
        whole.value &= _transfer("fwrite", header, 8 * Header.END, file)
        for span in self._layout.stored:
            whole.value &= _transfer("fwrite", handle.arena + span.start, len(span), file)
        whole.value &= call("fflush", I32, file).eq(0) & call("fsync", I32, call("fileno", I32, file)).eq(0)
        whole.value &= call("fclose", I32, file).eq(0)
        with when(whole.value):
            whole.value = call("rename", I32, draft, path.address).eq(0)
        refuse(~whole.value, Error.FILE, lambda: call("remove", I32, draft))


def _usable_processors() -> Value:
    mask = stack(I8, MAX_THREADS // 8)
    mask.store((I8 * (MAX_THREADS // 8))(0))
    call("sched_getaffinity", I32, I32(0), I64(MAX_THREADS // 8), mask.address)
    return maximum(intrinsic("ctpop", mask.cast(I64).load(MAX_THREADS // 64)).sum(), 1)


def _draft_name(path: Pointer, handle: Handle) -> Value:
    """It spells the process and the model, so that two saves to one path never share a draft."""
    owners = call("getpid", I32).to(I64), handle.words.address.as_integer()
    draft = stack(I8, _LONGEST_PATH + 1 + 16 * len(owners) + len(DRAFT_SUFFIX) + 1)
    end = Pointer(call("stpcpy", ADDRESS, call("stpcpy", ADDRESS, draft.address, path.address), text(".")), I8)
    for owner in owners:
        for digit in loop(16):
            end[digit] = (owner >> 4 * digit & 15).to(I8) + ord("a")
        end += 16
    call("stpcpy", ADDRESS, end.address, text(DRAFT_SUFFIX))
    return draft.address


def _transfer(direction: str, memory: Pointer, count: int, file: Value) -> Value:
    return call(direction, I64, memory.address, I64(1), I64(count), file).eq(count)
