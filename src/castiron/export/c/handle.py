"""What the exported functions share: their errors, and an open model as traced code sees it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, IntEnum

from castiron.backends.cpu.driver import JobWord, TeamWord
from castiron.backends.cpu.llvm import (
    ADDRESS,
    I8,
    I32,
    I64,
    VOID,
    Index,
    Module,
    Pointer,
    Type,
    Value,
    function,
    invoke,
    leave,
    loop,
    when,
)
from castiron.backends.cpu.vector_math import element_type
from castiron.export.c.launches import Launches
from castiron.export.c.layout import Layout, Part
from castiron.ir.dims import Dim

RUN, WORKER, DISMISS = "run", "worker", "dismiss"  # The driver's functions.


class Error(Enum):
    """Their codes count down from -1."""

    ARGUMENT = "An argument is null or out of range."
    TOKEN = "A token id is outside the vocabulary."
    CONTEXT = "The tokens do not fit the context."
    CPU = "This CPU lacks instructions that the model was exported for."
    MEMORY = "The system refused memory or a thread."
    FILE = "The weights file cannot be read or written."
    WRONG_WEIGHTS = "The file does not hold this export's weights."
    DAMAGED_WEIGHTS = "The weights file is cut short or damaged."
    NOT_FINITE = "The loss or the gradient is not finite, so the weights were left as they were."

    @property
    def code(self) -> int:
        return -1 - list(Error).index(self)


def refuse(condition: Value, error: Error, tidy: Callable[[], object] = lambda: None) -> None:
    with when(condition):
        tidy()
        leave(I32(error.code))


def is_null(pointer: Pointer) -> Value:
    return pointer.address.eq(ADDRESS.nothing)


class Word(IntEnum):
    """Indices into a model's i64 words. Its tables and its arena follow them, in the same mapping."""

    TEAM = 0
    JOB = TeamWord.END
    ARENA = JOB + JobWord.END
    MAPPED_BYTES = ARENA + 1
    WORKERS = ARENA + 2  # How many were started.
    FED = ARENA + 3  # The tokens in the cache.
    PACKED = ARENA + 4  # 1 while generation's weights are those of training.
    SAMPLES = ARENA + 5  # Those whose gradients have been added up.
    END = ARENA + 16


class Handle:
    def __init__(self, model: Pointer, launches: Launches) -> None:
        self.words, self._launches = model.cast(I64), launches
        self.team, self.job, self.values = (self.words + each for each in (Word.TEAM, Word.JOB, Word.END))

    @property
    def arena(self) -> Pointer:
        return Pointer(self.words.cast(ADDRESS)[Word.ARENA], I8)

    def buffer(self, part: Part, name: str) -> Pointer:
        return (self.arena + part.offsets[name]).cast(element_type(part.compiled.plan.buffers[name].spec.dtype))

    def fill(self, part: Part, name: str, count: Index, value: Callable[[Value], Value]) -> None:
        """An input's first values, from their indices."""
        target = self.buffer(part, name)
        for index in loop(count):
            target[index] = value(index).to(target.element)

    def resize(self, part: Part, dim: Dim, size: Index) -> None:
        self.values[self._launches.size_slot(part, dim)] = size

    def run(self, segment: str) -> None:
        span = self._launches.segments[segment]
        self.job[JobWord.FIRST], self.job[JobWord.STOP] = span.start, span.stop
        invoke(f"@{RUN}", ADDRESS, self.team.address, self.job.address)


class Exports:
    """Defines the functions that the header declares."""

    def __init__(self, module: Module, prefix: str, layout: Layout, launches: Launches) -> None:
        self.module, self.prefix, self.layout, self.launches = module, prefix, layout, launches

    @contextmanager
    def method(self, name: str, *arguments: Type, result: Type = I32) -> Iterator[tuple[Handle, list[Value]]]:
        """One whose first argument is a model, which may be null. Unless it leaves early, it gives 0 or null."""
        with function(self.module, f"{self.prefix}_{name}", result, ADDRESS, *arguments) as (model, *given):
            with when(is_null(Pointer(model, I8))):
                leave(I32(Error.ARGUMENT.code) if result == I32 else result.nothing)
            yield Handle(Pointer(model, I8), self.launches), given

    def call(self, name: str, handle: Handle, *arguments: Value, result: Type = I32) -> Value:
        return invoke(f"@{self.prefix}_{name}", result, handle.words.address, *arguments)

    def close(self, handle: Handle) -> None:
        self.call("close", handle, result=VOID)

    def check_tokens(self, tokens: Pointer, count: Value, fewest: int, room: Index) -> None:
        vocab = self.layout.generation.compiled.plan.buffers["logits"].shape[1]
        refuse(is_null(tokens) | (count < fewest), Error.ARGUMENT)
        refuse(count > room, Error.CONTEXT)
        for index in loop(count):
            refuse((tokens[index] < 0) | (tokens[index] >= vocab), Error.TOKEN)
