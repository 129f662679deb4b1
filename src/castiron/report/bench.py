"""Times generation and training against the machine's own limits."""

import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from timeit import timeit
from typing import NamedTuple

import numpy as np
from rich.table import Table

from castiron.backends import Executable, Limits
from castiron.errors import require_integer
from castiron.generate.model import Model
from castiron.generate.prompts import Prompter
from castiron.ir.buffers import Role
from castiron.ir.dims import Sizes, concrete
from castiron.ir.dtypes import Array
from castiron.ir.graph import STEP, Pattern
from castiron.ir.schedule import Kernel
from castiron.models.buffers import CACHE_TOKENS, OUTPUTS, TOKENS
from castiron.report.plan import number_column, table
from castiron.runtime.blueprint import Blueprint
from castiron.runtime.compile import EVALUATE, Compiled
from castiron.runtime.program import Program
from castiron.train import Trainer
from castiron.train.batches import loss_chunks
from castiron.train.blueprint import TrainingBlueprint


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

    for _ in model.stream(prompt, new_tokens + 1, ignore_eos=True, speculate=False, on_progress=note_first_token):
        pass
    return Rates(len(prompt) / (marks[1] - marks[0]), new_tokens / (time.perf_counter() - marks[1]))


def kernel_work(compiled: Compiled, index: int, sizes: Sizes) -> Work:
    """The products that a kernel must do, and the weights and cache that it must read for them."""
    kernel, specs = compiled.schedule.kernels[index], compiled.schedule.graph.buffers
    sizes = {**compiled.bounds, **sizes}
    operations = streamed = 0
    for node in kernel.nodes:
        flops = node.op.flops(*(concrete(specs[name].shape, sizes) for name in node.inputs))
        operations += flops
        stored = Role.WEIGHT if node.op.pattern is Pattern.PRODUCT else Role.STATE
        streamed += sum(specs[name].nbytes(sizes) for name in node.inputs if flops and specs[name].role is stored)
    return Work(operations, streamed)


class _Stopwatch:
    """Stands in for an executable, and times each of its kernels."""

    def __init__(self, executable: Executable, kernels: int) -> None:
        self._executable, self._kernels, self.steps = executable, kernels, list[Array]()

    def store(self, name: str, values: Array, first_row: int) -> None:
        self._executable.store(name, values, first_row)

    def run(self, sizes: Sizes, kernels: range) -> None:
        self.steps.append(np.pad(self.time(sizes, kernels), (kernels.start, self._kernels - kernels.stop)))

    def time(self, sizes: Sizes, kernels: range) -> list[float]:
        return self._executable.time(sizes, kernels)


class Trial(NamedTuple):
    """Something to time."""

    name: str
    tokens: int
    seconds: Callable[[], float]  # Does it once.
    work: list[Work]  # Of each kernel.
    counted_steps: int = 0  # If set, only so many of its last steps count, and `work` is that of one.


def _work(program: Program, sizes: Sizes, times: int = 1) -> list[Work]:
    """Of each kernel, if the step runs `times`. The segments around it pass once over weights, gradients and state."""
    compiled, graph = program.compiled, program.compiled.schedule.graph

    def work(index: int, kernel: Kernel) -> Work:
        segment = kernel.nodes[0].segment
        if segment == STEP:
            return Work(*(each * times for each in kernel_work(compiled, index, sizes)))
        touched = [] if segment == EVALUATE else graph.specs(set(map(graph.owner, kernel.operands)))
        return Work(0, sum(spec.nbytes(compiled.bounds) for spec in touched if not spec.role.transient))

    return [work(index, kernel) for index, kernel in enumerate(compiled.schedule.kernels)]


def _checked(name: str, value: int | None, usual: int, room: int) -> int:
    return require_integer(f"With this context, {name}", min(usual, room) if value is None else value, 1, room)


class Workload(NamedTuple):
    """Prefill of `prompt_tokens`, and decode of `new_tokens` after `depth`."""

    prompt_tokens: int
    new_tokens: int
    depth: int

    @staticmethod
    def within(context: int, prompt_tokens: int | None, new_tokens: int | None, depth: int | None) -> "Workload":
        require_integer("For a benchmark, context", context, 3)
        depth = _checked("--depth", depth or 1, 1, context - 2)
        prompt_tokens = _checked("--prompt-tokens", prompt_tokens, 512, context - 1)
        return Workload(prompt_tokens, _checked("--new-tokens", new_tokens, 64, context - depth - 1), depth)


def generation_trials(model: Model, workload: Workload) -> list[Trial]:
    """The model's prefix cache must be off."""
    length, new, depth = workload
    prompt, past = random_prompt(model, length), random_prompt(model, depth)
    prefill = _work(model.program, {TOKENS: length, OUTPUTS: 1, CACHE_TOKENS: length})
    decode = _work(model.program, {TOKENS: 1, OUTPUTS: 1, CACHE_TOKENS: depth + new // 2})
    return [
        Trial(f"prefill of {length:,}", length, lambda: length / time_generation(model, prompt, 0).prefill, prefill),
        Trial(
            f"decode of {new:,} after {depth:,}", 1, lambda: 1 / time_generation(model, past, new).decode, decode, new
        ),
    ]


def training_trials(trainer: Trainer, sample_tokens: int | None) -> list[Trial]:
    length = _checked("--sample-tokens", sample_tokens, 512, trainer.context)
    count = max(trainer.options.batch_tokens // length, 1)
    samples = list(np.random.default_rng(0).integers(trainer.config.vocab, size=(count, length)))
    # The work of one sample, as if its loss were one chunk.
    chunks = loss_chunks(trainer.micro_batch_tokens, trainer.config.vocab, trainer.program.compiled.backend.traits)
    sizes = {TOKENS: length, **dict.fromkeys(chunks, 0), next(iter(chunks)): length - 1}
    work = _work(trainer.program, sizes, times=count)
    return [
        Trial(
            f"training on {count:,} x {length:,}",
            count * length,
            lambda: timeit(lambda: trainer.step(samples), number=1),
            work,
        )
    ]


class Timing(NamedTuple):
    """How long some work took."""

    name: str
    seconds: float
    work: Work

    @staticmethod
    def of(name: str, seconds: float, works: Iterable[Work]) -> "Timing":
        return Timing(name, seconds, Work(*map(sum, zip(*works, strict=True))))

    def floors(self, limits: Limits) -> tuple[float, float]:
        """The seconds that it would take if only arithmetic limited it, and if only bandwidth did."""
        return self.work.operations / limits.operations_a_second, self.work.bytes / limits.bytes_a_second


class Measurement(NamedTuple):
    """Of one trial. Kernels are there only in a profile, and only those that ran."""

    whole: Timing
    tokens: int
    kernels: list[Timing]
    kinds: list[Timing]  # The kernels, summed over layers and chunks.


class Results(NamedTuple):
    device: str
    limits: Limits | None
    measurements: list[Measurement]


class Benchmark:
    def __init__(self, program: Program, trials: list[Trial]) -> None:
        self._program, self._trials = program, trials

    @staticmethod
    def of_generation(
        blueprint: Blueprint, prompt_tokens: int | None = None, new_tokens: int | None = None, depth: int | None = None
    ) -> "Benchmark":
        blueprint = replace(blueprint, options=replace(blueprint.options, prefix_cache=False))
        prompter = Prompter(blueprint)
        workload = Workload.within(prompter.context, prompt_tokens, new_tokens, depth)
        model = Model(blueprint, prompter)
        return Benchmark(model.program, generation_trials(model, workload))

    @staticmethod
    def of_training(blueprint: TrainingBlueprint, sample_tokens: int | None = None) -> "Benchmark":
        trainer = Trainer(blueprint)
        return Benchmark(trainer.program, training_trials(trainer, sample_tokens))

    def run(self, repeats: int, profile: bool) -> Results:
        require_integer("--repeats", repeats, 1)
        limits = self._limits()
        measurements = [self._measure(trial, repeats, profile) for trial in self._trials]
        return Results(self._program.compiled.backend.description, limits, measurements)

    def _limits(self) -> Limits | None:
        compiled = self._program.compiled
        specs, weights = compiled.schedule.graph.buffers, compiled.plan.regions["weights"]
        rights = [specs[node.inputs[1]] for node in compiled.schedule.graph.nodes if node.op.pattern is Pattern.PRODUCT]
        dtype = max(rights, key=lambda spec: spec.nbytes(compiled.bounds) * (spec.layer is not None)).dtype
        return compiled.backend.measure_limits(self._program.arena, weights, dtype)

    def _measure(self, trial: Trial, repeats: int, profile: bool) -> Measurement:
        trial.seconds()  # Touch the pages first.
        whole = Timing.of(trial.name, statistics.median(trial.seconds() for _ in range(repeats)), trial.work)
        compiled, kernels, alike = self._program.compiled, [], dict[str, list[Timing]]()
        if profile:
            for kernel, seconds, work in zip(compiled.schedule.kernels, self._profile(trial), trial.work, strict=True):
                if seconds > 0:
                    kernels.append(Timing(kernel.name, float(seconds), work))
                    alike.setdefault(_kind(compiled, kernel), []).append(kernels[-1])
        kinds = [
            Timing.of(kind, sum(each.seconds for each in members), (each.work for each in members))
            for kind, members in alike.items()
        ]
        return Measurement(whole, trial.tokens, kernels, kinds)

    def _profile(self, trial: Trial) -> Array:
        """Each kernel's seconds."""
        usual = self._program.executable
        self._program.executable = stopwatch = _Stopwatch(usual, len(trial.work))
        try:
            trial.seconds()
        finally:
            self._program.executable = usual
        steps = np.array(stopwatch.steps[-trial.counted_steps :])
        seconds: Array = np.median(steps, 0) if trial.counted_steps else steps.sum(0)
        return seconds


def _kind(compiled: Compiled, kernel: Kernel) -> str:
    """Its name without the layer or the chunk; outside the step, its segment."""
    name, segment = compiled.plan.buffers[kernel.name].spec.short_name, kernel.nodes[0].segment
    return re.sub(r"(?<=s)\d+|(?<=grad)\d+", "", name) if segment == STEP else segment


def as_tables(results: Results) -> Iterator[Table]:
    """The rates, and then any profiles."""
    rates = table(results.device, "work", number_column("tokens/s"), "share of the limit")
    for whole, tokens, _, _ in results.measurements:
        rates.add_row(whole.name, f"{tokens / whole.seconds:,.1f}", _share(whole, results.limits))
    yield rates
    yield from (_kernel_table(each, results.limits) for each in results.measurements if each.kinds)


def _kernel_table(measurement: Measurement, limits: Limits | None) -> Table:
    result = table(measurement.whole.name, "kernel", number_column("ms"), number_column("of all"), "share of the limit")
    total = sum(each.seconds for each in measurement.kinds)
    for each in sorted(measurement.kinds, key=lambda each: -each.seconds):
        result.add_row(each.name, f"{1e3 * each.seconds:,.3f}", f"{each.seconds / total:.1%}", _share(each, limits))
    return result


def _share(timing: Timing, limits: Limits | None) -> str:
    """Of whichever limit is the nearer."""
    if limits is None or not any(timing.work):
        return ""
    computing, reading = timing.floors(limits)
    if computing > reading:
        return f"{computing / timing.seconds:.0%} of {limits.operations_a_second / 1e9:,.0f} Gop/s"
    return f"{reading / timing.seconds:.0%} of {limits.bytes_a_second / 1e9:,.1f} GB/s"
