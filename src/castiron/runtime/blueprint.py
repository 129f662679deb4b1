"""Reads a model as far as its memory plan, so that every refusal comes before any work."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from castiron.checkpoints import locate, read_json, read_tensors, weights_at_hand
from castiron.errors import CastironError, require_integer
from castiron.formats import WEIGHT_DTYPES
from castiron.ir.buffers import BufferSpec, Mode, instantiate
from castiron.ir.dims import Sizes, fixed
from castiron.ir.dtypes import BF16, F16, F32, DType
from castiron.models import Config, Options, identify
from castiron.models.buffers import (
    CACHE,
    CACHE_TOKENS,
    CONTEXT,
    LAYER_NAMES,
    MATRIX,
    OUTPUTS,
    SEATS,
    TOKENS,
    config_sizes,
)
from castiron.runtime.arena import check_fit
from castiron.runtime.compile import Compiled, compile
from castiron.runtime.devices import open_backend
from castiron.runtime.program import Program
from castiron.runtime.weights import Checkpoint, Rows, StoredWeight, load_weights, random_weights

DEFAULT_CONTEXT = 8192
MAX_BATCH, MAX_CHUNK_TOKENS, MAX_CACHE_TOKENS = 4096, 65536, 2**30
_SCORED_ROWS = 32  # The fewest logits that a step has room for: enough to keep the head from waiting on memory.
_TORCH_DTYPES = {"float32": F32, "bfloat16": BF16, "float16": F16}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """See `castiron.load`."""

    device: str = "auto"
    weights: str | None = None
    context: int | None = None
    threads: int | None = None
    cache_tokens: int | None = None
    max_batch: int = 16
    chunk_tokens: int = 512
    prefix_cache: bool = True
    random_weights: bool = False
    guard: bool = False


@dataclass(frozen=True)
class Blueprint:
    source: str | os.PathLike[str]
    options: LoadOptions
    folder: Path
    config: Config
    compiled: Compiled
    stored: dict[str, StoredWeight] | None  # None while the weights are not at hand.

    @staticmethod
    def read(source: str | os.PathLike[str], options: LoadOptions) -> "Blueprint":
        """Downloads no weights, and reads only the headers of those that are here."""
        if options.weights not in (None, *WEIGHT_DTYPES):
            raise CastironError(f"weights must be one of {', '.join(WEIGHT_DTYPES)}, not {options.weights!r}.")
        backend, folder = open_backend(options.device, options.threads), locate(source, weights=False)
        settings = Options(read_json(folder / "config.json"), str(folder / "config.json"))
        family, config = identify(settings)
        bounds = _bounds(config, options)

        checkpoint = None
        if weights_at_hand(source) and not options.random_weights:
            checkpoint = Checkpoint(family, read_tensors(folder))
            config = replace(config, tied_head=checkpoint.settle_head(config.tied_head))
        specs = instantiate(family.specs, config, Mode.GENERATE, config_sizes(config), config.layers)
        stored = checkpoint.match(specs) if checkpoint else None
        if stored is not None:
            specs = [spec for spec in specs if spec.name in stored or not spec.optional]

        graph = family.trace(config, _with_types(specs, options.weights, stored, settings))
        compiled = compile(graph, backend, bounds, guard=options.guard, layer_names=LAYER_NAMES)
        return Blueprint(source, options, folder, config, compiled, stored)

    def build(self) -> Program:
        """Fetch the weights if need be, compile the kernels and fill the arena."""
        if self.stored is None and not self.options.random_weights:
            check_fit(self.compiled.plan)
            read_tensors(locate(self.source))
            return Blueprint.read(self.source, self.options).build()
        program = Program(self.compiled)
        sources: dict[str, Rows] = random_weights(self.compiled.plan) if self.stored is None else {**self.stored}
        if self.config.rotation:
            sources["rope_table"] = self.config.rotation.table
        load_weights(program, sources)
        return program


def _bounds(config: Config, options: LoadOptions) -> Sizes:
    context = min(config.max_context, DEFAULT_CONTEXT)
    cache_tokens = options.cache_tokens
    if cache_tokens is not None:
        cache_tokens = require_integer("cache_tokens", cache_tokens, 1, MAX_CACHE_TOKENS)
        context = min(context, cache_tokens)
    if options.context is not None:
        context = require_integer("For this model, context", options.context, 1, config.max_context)
    if cache_tokens is not None and cache_tokens < context:
        raise CastironError(f"cache_tokens is {cache_tokens:,}, too few for one context of {context:,}. Raise it.")
    cache_tokens = cache_tokens or context
    seats = require_integer("max_batch", options.max_batch, 1, MAX_BATCH)
    tokens = min(require_integer("chunk_tokens", options.chunk_tokens, 1, MAX_CHUNK_TOKENS), cache_tokens)
    outputs = min(max(seats, _SCORED_ROWS), tokens)
    return {CONTEXT: context, CACHE_TOKENS: cache_tokens, SEATS: seats, TOKENS: tokens, OUTPUTS: outputs}


def _with_types(
    specs: list[BufferSpec], weights: str | None, stored: dict[str, StoredWeight] | None, settings: Options
) -> list[BufferSpec]:
    """Settle the types of the matrices and of the cache."""

    def as_stored(spec: BufferSpec) -> DType:
        if stored is None:
            return settings.choice("dtype" if "dtype" in settings else "torch_dtype", _TORCH_DTYPES, "float32")
        return WEIGHT_DTYPES[stored[spec.alias_of or spec.name].tensor.dtype]

    def as_asked(spec: BufferSpec) -> DType:
        asked = WEIGHT_DTYPES[weights] if weights else None
        return asked if asked and fixed(spec.shape[1]) % asked.block == 0 else as_stored(spec)

    types = {spec.name: as_asked(spec) for spec in specs if spec.dtype == MATRIX}
    cache = F32 if set(types.values()) == {F32} and weights in (None, "f32") else BF16
    return [spec._replace(dtype=cache if spec.dtype == CACHE else types.get(spec.name, spec.dtype)) for spec in specs]
