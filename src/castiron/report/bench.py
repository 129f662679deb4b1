"""Times generation against the machine's own limits."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from rich.table import Table

from castiron.backends import Executable, Limits
from castiron.errors import require_integer
from castiron.generate.model import Model
from castiron.ir.buffers import Role
from castiron.ir.dims import Sizes, concrete
from castiron.ir.dtypes import Array
from castiron.ir.graph import Pattern
from castiron.models.buffers import CACHE_TOKENS, OUTPUTS, TOKENS
from castiron.report.plan import number_column, table
from castiron.runtime.compile import Compiled


class Rates(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


class Work(NamedTuple):
    operations: int
    bytes: int


def random_prompt(model: Model, length: int) -> list[int]:
    ids: list[int] = np.random.default_rng(0).integers(model.config.vocab, size=length).tolist()
    return ids


def time_generation(model: Model, prompt: list[int], new_tokens: int) -> Rates:
    """One request: the time to its first token, then the rate of `new_tokens` more."""
    marks = [time.perf_counter()]

    def note_first_token(done: int, total: int) -> None:
        if done == total:
            marks.append(time.perf_counter())

    for _ in model.stream(prompt, new_tokens + 1, ignore_eos=True, on_progress=note_first_token):
        pass
    return Rates(len(prompt) / (marks[1] - marks[0]), new_tokens / (time.perf_counter() - marks[1]))


def kernel_work(compiled: Compiled, index: int, sizes: Sizes) -> Work:
    """The products that a kernel must do, and the weights and cache that it must read for them."""
    kernel, specs, sizes = (
        compiled.schedule.kernels[index],
        compiled.schedule.graph.buffers,
        {**compiled.bounds, **sizes},
    )
    operations = streamed = 0
    for node in kernel.nodes:
        flops = node.op.flops(*(concrete(specs[name].shape, sizes) for name in node.inputs))
        operations += flops
        stored = Role.WEIGHT if node.op.pattern is Pattern.PRODUCT else Role.STATE
        streamed += sum(specs[name].nbytes(sizes) for name in node.inputs if flops and specs[name].role is stored)
    return Work(operations, streamed)


class _Stopwatch:
    """Stands in for an executable, and runs it a kernel at a time."""

    def __init__(self, executable: Executable) -> None:
        self._executable, self.steps = executable, list[list[float]]()

    def store(self, name: str, values: Array, first_row: int) -> None:
        self._executable.store(name, values, first_row)

    def run(self, sizes: Sizes, kernels: range) -> None:
        self._executable.run(sizes, range(0))
        marks = [time.perf_counter()]
        for index in kernels:
            self._executable.run({}, range(index, index + 1))
            marks.append(time.perf_counter())
        self.steps.append(np.diff(marks).tolist())


class Workload(NamedTuple):
    """Prefill of `prompt_tokens`, and decode of `new_tokens` after `depth`."""

    prompt_tokens: int
    new_tokens: int
    depth: int
    repeats: int

    @staticmethod
    def within(context: int, prompt_tokens: int | None, new_tokens: int | None, depth: int, repeats: int) -> "Workload":
        def checked(name: str, value: int | None, usual: int, room: int) -> int:
            return require_integer(f"With this context, {name}", min(usual, room) if value is None else value, 1, room)

        depth = checked("--depth", depth or 1, 1, context - 2)
        return Workload(
            checked("--prompt-tokens", prompt_tokens, 512, context - 1),
            checked("--new-tokens", new_tokens, 64, context - depth - 1),
            depth,
            require_integer("--repeats", repeats, 1),
        )


class Benchmark:
    """The model's prefix cache must be off."""

    def __init__(self, model: Model, workload: Workload) -> None:
        self._model, self._compiled = model, model.program.compiled
        prompt_tokens, self._new_tokens, depth, self._repeats = workload
        self._prompt, self._past = random_prompt(model, prompt_tokens), random_prompt(model, depth)
        self._decode_sizes = {TOKENS: 1, OUTPUTS: 1, CACHE_TOKENS: depth + self._new_tokens // 2}
        weights = model.plan.regions["weights"]
        dtype = model.plan.layers[0].buffers["mlp_down_w"].spec.dtype
        self._limits = self._compiled.backend.measure_limits(model.program.memory[weights.start : weights.stop], dtype)

    def _work(self, sizes: Sizes) -> list[Work]:
        return [kernel_work(self._compiled, index, sizes) for index in range(len(self._compiled.schedule.kernels))]

    def _prefill_work(self) -> list[Work]:
        return self._work({TOKENS: len(self._prompt), OUTPUTS: 1, CACHE_TOKENS: len(self._prompt)})

    def summary(self) -> Table:
        time_generation(self._model, self._prompt, 0)  # Touch the pages first.
        repeats = range(self._repeats)
        prefill = statistics.median(time_generation(self._model, self._prompt, 0).prefill for _ in repeats)
        decode = statistics.median(time_generation(self._model, self._past, self._new_tokens).decode for _ in repeats)
        result = table(self._model.device, "work", number_column("tokens/s"), "share of the limit")
        rows = [
            (f"prefill of {len(self._prompt):,}", prefill, self._prefill_work(), len(self._prompt) / prefill),
            (
                f"decode of {self._new_tokens:,} after {len(self._past):,}",
                decode,
                self._work(self._decode_sizes),
                1 / decode,
            ),
        ]
        for name, rate, work, seconds in rows:
            result.add_row(
                name, f"{rate:,.1f}", _share(Work(*map(sum, zip(*work, strict=True))), seconds, self._limits)
            )
        return result

    def profile(self) -> Iterator[Table]:
        program, usual = self._model.program, self._model.program.executable
        program.executable = stopwatch = _Stopwatch(usual)
        try:
            for _ in range(self._repeats):
                time_generation(self._model, self._prompt, 0)
            prefill = np.sum(stopwatch.steps, 0) / self._repeats
            time_generation(self._model, self._past, self._new_tokens)
            decode = np.median(stopwatch.steps[-self._new_tokens :], 0)
        finally:
            program.executable = usual
        yield self._kernel_table("Prefill", prefill, self._prefill_work())
        yield self._kernel_table("One decode step", decode, self._work(self._decode_sizes))

    def _kernel_table(self, title: str, seconds: Array, work: list[Work]) -> Table:
        """Each kernel is summed over the layers. Its name is the last buffer that it writes."""
        times, operations, streamed = Counter[str](), Counter[str](), Counter[str]()
        for kernel, taken, needed in zip(self._model.plan.kernels, seconds, work, strict=True):
            name = self._model.plan.buffers[kernel].spec.short_name
            times[name] += taken
            operations[name] += needed.operations
            streamed[name] += needed.bytes
        result = table(title, "kernel", number_column("ms"), number_column("of all"), "share of the limit")
        for name, taken in times.most_common():
            share = _share(Work(operations[name], streamed[name]), taken, self._limits)
            result.add_row(name, f"{1e3 * taken:,.3f}", f"{taken / seconds.sum():.1%}", share)
        return result


def _share(work: Work, seconds: float, limits: Limits | None) -> str:
    """Of whichever limit is the nearer."""
    if limits is None or not work.operations:
        return ""
    computing, reading = work.operations / limits.operations_a_second, work.bytes / limits.bytes_a_second
    if computing > reading:
        return f"{computing / seconds:.0%} of {limits.operations_a_second / 1e9:,.0f} Gop/s"
    return f"{reading / seconds:.0%} of {limits.bytes_a_second / 1e9:,.1f} GB/s"
