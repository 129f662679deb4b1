"""Plans a training run within its memory budget, before any work."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from castiron.backends import Backend, Traits
from castiron.checkpoints import has_weights, locate
from castiron.errors import CastironError, require_integer
from castiron.ir.buffers import BufferSpec, Mode
from castiron.ir.dims import Sizes
from castiron.ir.dtypes import BF16, F32
from castiron.machine import format_bytes
from castiron.models import Config, blocks
from castiron.models.buffers import ADAPTER, CONTEXT, LAYER_NAMES, TOKENS
from castiron.models.config import NO_DROPOUT, DropoutRates, Lora
from castiron.models.lora import lora_naming
from castiron.models.naming import Naming
from castiron.runtime.compile import Compiled, Training, compile
from castiron.runtime.devices import open_backend
from castiron.runtime.files import Location, ModelFiles
from castiron.runtime.fit import check_fit, describe_regions
from castiron.runtime.program import Program
from castiron.runtime.weights import StoredWeight, load_weights
from castiron.train.batches import loss_chunks
from castiron.train.options import TrainOptions

_FEWEST_MICRO_TOKENS = 256  # Below this, recomputation costs less than halving.


@dataclass(frozen=True)
class TrainingBlueprint:
    files: ModelFiles
    options: TrainOptions
    config: Config
    weights: str | None  # What its matrices are converted to, as in `castiron.load`.
    naming: Naming  # Of the trained weights.
    trained: list[BufferSpec]
    stored: dict[str, StoredWeight]
    compiled: Compiled
    recompute: bool
    budget: int

    @staticmethod
    def read(source: Location, options: TrainOptions) -> "TrainingBlueprint":
        return TrainingBlueprint.of(ModelFiles.open(source, options.adapter, options.random_weights), options)

    @staticmethod
    def of(files: ModelFiles, options: TrainOptions, backend: Backend | None = None) -> "TrainingBlueprint":
        config, device = _config(files, options), backend or open_backend(options.device, options.threads)
        naming = lora_naming(files.family) if config.lora else files.family.naming
        specs, stored = files.declare(config, Mode.TRAIN)
        specs = _targeted(specs, naming, options.lora_targets)
        quantised = bool(config.lora) and any(each.tensor.format().block > 1 for each in stored.values())
        weights = options.weights or (None if quantised else options.precision)
        specs, _ = files.typed(specs, stored, weights)
        specs = [spec._replace(dtype=F32) if spec.short_name in naming.sources else spec for spec in specs]
        trained = [spec for spec in specs if spec.short_name in naming.sources and spec.alias_of is None]
        dtype, context = BF16 if options.precision == "bf16" else F32, _context(config, options)

        def attempt(tokens: int, recompute: bool) -> Compiled:
            chunks = loss_chunks(tokens, config.vocab, device.traits)
            head = partial(blocks.loss, chunks=list(chunks))
            graph, plain = (
                files.family.trace(each, specs, head, dtype) for each in (config, replace(config, dropout=NO_DROPOUT))
            )
            losses = [f"losses{index}" for index in range(len(chunks))]
            training = Training(
                [each.name for each in trained], losses, "loss_scale", options.update, dtype, recompute, plain
            )
            bounds: Sizes = {TOKENS: tokens, CONTEXT: min(context, tokens), **chunks}
            return compile(graph, device, bounds, training, guard=options.guard, layer_names=LAYER_NAMES)

        choices, budget = list(_choices(options, context, device.traits)), options.budget(device.capacity())
        for index, (tokens, recompute) in enumerate(choices):
            compiled = attempt(tokens, recompute)
            if compiled.plan.total_bytes <= budget:
                return TrainingBlueprint(
                    files, options, config, weights, naming, trained, stored, compiled, recompute, budget
                )
            if compiled.plan.regions["inputs"].start > budget and index < len(choices) - 1:
                compiled = attempt(*choices[-1])  # Nothing can fit, so go straight to what is needed.
                break
        smaller = "use quantised weights" if config.lora else "train a LoRA adapter"
        advice = (
            "Raise memory, or lower micro_batch_tokens."
            if options.micro_batch_tokens
            else f"Raise memory, use shorter samples, or {smaller}."
        )
        raise CastironError(
            f"With micro-batches of {compiled.bounds[TOKENS]:,} tokens, this run needs at least "
            f"{format_bytes(compiled.plan.total_bytes)} ({describe_regions(compiled.plan)}), "
            f"and the memory budget is {format_bytes(budget)}. {advice}"
        )

    @property
    def micro_batch_tokens(self) -> int:
        return self.compiled.bounds[TOKENS]

    @property
    def summary(self) -> str:
        return (
            f"Micro-batches of {self.micro_batch_tokens:,} tokens, {'with' if self.recompute else 'without'} "
            f"recomputation, take {format_bytes(self.compiled.plan.total_bytes)} "
            f"of a budget of {format_bytes(self.budget)}."
        )

    def fetched(self) -> "TrainingBlueprint":
        if not self.files.lacks_weights:
            return self
        check_fit(self.compiled)
        if not has_weights(locate(self.files.source)):
            raise CastironError(
                f"{self.files.source} has no weights. To train from its config, ask for random weights."
            )
        return TrainingBlueprint.of(self.files.fetched(), self.options)

    def digest(self, trained_too: bool = False) -> str:
        """Of the first row of each stored weight that is frozen: enough to tell one base model from another."""
        names = sorted(self.stored.keys() - {spec.name for spec in self.trained if not trained_too})
        return hashlib.sha256(b"".join(self.stored[name](slice(1)).tobytes() for name in names)).hexdigest()

    def build(self) -> Program:
        program = Program(self.compiled)
        load_weights(program, self.config, self.stored, self.options.seed)
        return program


def _config(files: ModelFiles, options: TrainOptions) -> Config:
    config, rank = files.config, options.lora_rank
    if config.lora and (rank not in (None, config.lora.rank) or options.lora_alpha or options.lora_targets):
        raise CastironError(f"The adapter (rank {config.lora.rank}) has its shape already. Leave the LoRA options out.")
    if rank and not config.lora:
        lora = Lora(rank, (options.lora_alpha or 2 * rank) / rank)
        config = replace(config, lora=lora, dropout=config.dropout._replace(lora=0.0))
    for name in ("weights", "lora_alpha", "lora_dropout", "lora_targets"):
        if not config.lora and getattr(options, name) is not None:
            raise CastironError(f"{name} is for LoRA, and full fine-tuning keeps f32 weights. Give a LoRA rank too.")
    if config.lora and options.random_weights:
        raise CastironError("An adapter for random weights could never be loaded again. Train them in full.")
    rates = config.dropout
    if options.dropout is not None:
        rates = DropoutRates(*(None if rate is None else options.dropout for rate in rates))
    return replace(config, dropout=rates if options.lora_dropout is None else rates._replace(lora=options.lora_dropout))


def module_name(naming: Naming, spec: BufferSpec) -> str:
    """Of the linear layer that an adapter's matrix belongs to, within its block."""
    return naming.sources[spec.short_name].name.split("{}.")[1].split(".lora_")[0]


def _targeted(specs: list[BufferSpec], naming: Naming, targets: Sequence[str] | None) -> list[BufferSpec]:
    """As in PEFT, a target is the end of a module's name."""
    if targets is None:
        return specs
    modules = {spec.name: f".{module_name(naming, spec)}" for spec in specs if spec.dtype == ADAPTER}
    endings = tuple(f".{target}" for target in ([targets] if isinstance(targets, str) else targets))
    for ending in endings or ["."]:
        if not any(module.endswith(ending) for module in modules.values()):
            known = ", ".join(sorted({module[1:] for module in modules.values()}))
            raise CastironError(f"lora_targets has {ending[1:]!r}, and this model's linear layers are {known}.")
    return [spec for spec in specs if spec.name not in modules or modules[spec.name].endswith(endings)]


def _context(config: Config, options: TrainOptions) -> int:
    """The longest sample."""
    if options.context is None:
        return min(config.max_context, options.micro_batch_tokens or options.batch_tokens)
    if options.micro_batch_tokens and options.micro_batch_tokens < options.context:
        raise CastironError(f"micro_batch_tokens must hold a whole sample of {options.context:,} tokens. Raise it.")
    return require_integer("For this model, context", options.context, 2, config.max_context)


def _choices(options: TrainOptions, context: int, traits: Traits) -> Iterator[tuple[int, bool]]:
    """Micro-batch sizes and whether to recompute, the fastest first. The last needs the least memory."""
    sizes = [options.micro_batch_tokens or max(min(options.batch_tokens, traits.micro_tokens), context)]
    # If the user has not said how long samples are, their limit may shrink too, as a last resort.
    smallest = options.context or min(context, _FEWEST_MICRO_TOKENS)
    while sizes[-1] > smallest and not options.micro_batch_tokens:
        sizes.append(max(-(-sizes[-1] // 2), context if sizes[-1] > context else smallest))
    large = [size for size in sizes if size >= max(context, _FEWEST_MICRO_TOKENS)]
    modes = (False, True) if options.recompute is None else (options.recompute,)
    yield from ((size, recompute) for recompute in modes for size in large)
    yield from ((size, recompute) for size in sizes[len(large) :] for recompute in modes)
