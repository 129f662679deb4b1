"""How memory grows with context and batch.

Every point is compiled afresh, since sizes also decide a GPU's scratch buffers and the chunks of the loss.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from castiron.backends import UNBOUNDED
from castiron.machine import collector_paused
from castiron.models.buffers import CACHE_TOKENS, CONTEXT
from castiron.runtime.blueprint import MAX_CACHE_TOKENS, Blueprint
from castiron.runtime.compile import Compiled
from castiron.train.blueprint import TrainingBlueprint
from castiron.train.options import MAX_BATCH_TOKENS

_BATCHES = (1, 2, 4, 8, 16, 32, 64)
_CONTEXT_FACTORS = (1 / 16, 1 / 4, 1 / 2, 1, 2, 4, 16)
_TRAINING_FACTORS, _FEW_FACTORS = (1 / 4, 1 / 2, 1, 2, 4), (1 / 4, 1, 4)
_MANY_KERNELS = 4000  # From here a point takes about a second, so there are few.


class Point(NamedTuple):
    size: int
    options: str  # With these added, `castiron plan` gives this plan.
    regions: dict[str, int]  # In bytes.
    current: bool  # Whether it is the plan that the page draws.


class Curve(NamedTuple):
    name: str  # Of the size that varies.
    note: str
    points: list[Point]


def generation_growth(blueprint: Blueprint) -> list[Curve]:
    files, bounds = blueprint.files, blueprint.compiled.bounds
    context, cache_tokens = bounds[CONTEXT], bounds[CACHE_TOKENS]

    def point(size: int, **changes: Any) -> Point:
        changed = Blueprint.of(files, replace(blueprint.options, **changes), blueprint.compiled.backend)
        return _point(size, changes, changed.compiled, blueprint.compiled)

    by_context = [
        point(size, context=size, cache_tokens=min(size * cache_tokens // context, MAX_CACHE_TOKENS))
        for size in _scaled(context, _CONTEXT_FACTORS, 1, files.config.max_context)
    ]
    by_batch = [
        point(size, context=context, cache_tokens=size * context, max_batch=size)
        for size in _BATCHES
        if size * context <= MAX_CACHE_TOKENS
    ]
    return [
        Curve("context", "The cache grows in proportion.", by_context),
        Curve("batch", f"The cache holds {context:,} tokens for each sequence.", by_batch),
    ]


def training_growth(blueprint: TrainingBlueprint) -> list[Curve]:
    context, tokens = blueprint.compiled.bounds[CONTEXT], blueprint.micro_batch_tokens
    unlimited = replace(blueprint.options, memory=UNBOUNDED, recompute=blueprint.recompute)
    factors = _TRAINING_FACTORS if len(blueprint.compiled.plan.kernels) < _MANY_KERNELS else _FEW_FACTORS

    @functools.cache
    def point(micro_batch_tokens: int, sample_tokens: int) -> Point:
        changes: dict[str, Any] = {"micro_batch_tokens": micro_batch_tokens, "context": sample_tokens}
        compiled = blueprint.compiled
        if (micro_batch_tokens, sample_tokens) != (tokens, context):
            with collector_paused():
                compiled = TrainingBlueprint.of(blueprint.files, replace(unlimited, **changes)).compiled
        return _point(micro_batch_tokens, changes | {"recompute": blueprint.recompute}, compiled, blueprint.compiled)

    by_context = [point(size, size) for size in _scaled(context, factors, 2, blueprint.config.max_context)]
    by_batch = [point(size, min(size, context)) for size in _scaled(tokens, factors, 2, MAX_BATCH_TOKENS)]
    return [
        Curve("context", "A micro-batch is one sample of this length. The budget is ignored.", by_context),
        Curve("micro-batch", f"In tokens, with samples of up to {context:,}. The budget is ignored.", by_batch),
    ]


def _scaled(size: int, factors: Iterable[float], low: int, high: int) -> list[int]:
    return sorted({min(max(int(size * factor), low), high) for factor in factors})


def _point(size: int, changes: Mapping[str, int], compiled: Compiled, drawn: Compiled) -> Point:
    options = " ".join(_option(name.replace("_", "-"), value) for name, value in changes.items())
    regions = {name: len(span) for name, span in compiled.plan.regions.items()}
    return Point(size, options, regions, compiled.bounds == drawn.bounds)


def _option(name: str, value: int) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {value}"
