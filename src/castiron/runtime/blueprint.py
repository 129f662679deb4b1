"""Reads a model as far as its memory plan, so that every refusal comes before any work."""

import os
from dataclasses import dataclass, replace

from castiron.backends import Backend, Traits
from castiron.errors import CastironError, require_integer
from castiron.ir.buffers import Mode
from castiron.ir.dims import Sizes
from castiron.models import Config, blocks
from castiron.models.buffers import CACHE_TOKENS, CONTEXT, LAYER_NAMES, OUTPUTS, SEATS, SEQUENCES, TOKENS
from castiron.models.config import NO_DROPOUT
from castiron.runtime.compile import Compiled, compile
from castiron.runtime.devices import open_backend
from castiron.runtime.files import ModelFiles
from castiron.runtime.fit import check_fit
from castiron.runtime.program import Program
from castiron.runtime.weights import StoredWeight, load_weights

DEFAULT_CONTEXT = 8192
MAX_BATCH, MAX_CHUNK_TOKENS, MAX_CACHE_TOKENS = 4096, 65536, 2**30
_SCORED_ROWS = 32  # The fewest logits that a step has room for: enough to keep the head from waiting on memory.


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """See `castiron.load`."""

    device: str = "auto"
    weights: str | None = None
    context: int | None = None
    threads: int | None = None
    adapter: str | os.PathLike[str] | None = None
    draft: str | os.PathLike[str] | None = None
    cache_tokens: int | None = None
    max_batch: int = 16
    chunk_tokens: int | None = None
    prefix_cache: bool | None = None
    random_weights: bool = False
    guard: bool = False


@dataclass(frozen=True)
class Blueprint:
    files: ModelFiles
    options: LoadOptions
    compiled: Compiled
    stored: dict[str, StoredWeight]
    draft: "Blueprint | None" = None  # A smaller model that guesses for this one, on the same back end.

    @staticmethod
    def read(source: str | os.PathLike[str], options: LoadOptions) -> "Blueprint":
        """Downloads no weights, and reads only the headers of those that are here."""
        blueprint = Blueprint.of(ModelFiles.open(source, options.adapter, options.random_weights), options)
        if options.draft is None:
            return blueprint
        files, bounds = ModelFiles.open(options.draft, None, options.random_weights), blueprint.compiled.bounds
        context = min(bounds[CONTEXT], files.config.max_context)
        sizes = replace(options, context=context, cache_tokens=bounds[CACHE_TOKENS])
        return replace(blueprint, draft=Blueprint.of(files, sizes, blueprint.compiled.backend))

    @staticmethod
    def of(files: ModelFiles, options: LoadOptions, backend: Backend | None = None) -> "Blueprint":
        backend = backend or open_backend(options.device, options.threads)
        config = replace(files.config, dropout=NO_DROPOUT)
        bounds = _bounds(config, options, backend.traits)
        specs, stored = files.declare(config, Mode.GENERATE)
        graph = files.family.trace(config, files.typed(specs, stored, options.weights)[0], blocks.predict)
        return Blueprint(
            files, options, compile(graph, backend, bounds, guard=options.guard, layer_names=LAYER_NAMES), stored
        )

    def fetched(self) -> "Blueprint":
        """With its weights on this machine."""
        if not self.files.lacks_weights:
            return self
        check_fit(self.compiled)
        return replace(Blueprint.of(self.files.fetched(), self.options, self.compiled.backend), draft=self.draft)

    def build(self) -> Program:
        """Fetch the weights if need be, compile the kernels and fill the arena."""
        blueprint = self.fetched()
        program = Program(blueprint.compiled)
        load_weights(program, blueprint.files.config, blueprint.stored)
        return program


def _bounds(config: Config, options: LoadOptions, traits: Traits) -> Sizes:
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
    tokens = traits.chunk_tokens if options.chunk_tokens is None else options.chunk_tokens
    tokens = min(require_integer("chunk_tokens", tokens, 1, MAX_CHUNK_TOKENS), cache_tokens)
    outputs = min(max(seats, _SCORED_ROWS), tokens)
    sizes = {TOKENS: tokens, SEQUENCES: seats, OUTPUTS: outputs}
    return {CONTEXT: context, CACHE_TOKENS: cache_tokens, SEATS: seats, **sizes}
