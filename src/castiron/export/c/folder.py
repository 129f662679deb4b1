"""Writes an export's four files."""

import hashlib
import re
from dataclasses import fields, replace
from typing import Any

import jinja2

from castiron.backends.cpu.backend import CpuBackend
from castiron.backends.cpu.isa import GENERIC, ISAS, Isa, host_target, least_target, usable_isas
from castiron.checkpoints.writing import replace_files
from castiron.errors import CastironError, user_path
from castiron.export.c import weights_file
from castiron.export.c.handle import Error
from castiron.export.c.layout import Layout
from castiron.export.c.library import compile_library
from castiron.export.c.offsets import Offsets
from castiron.generate.prompts import Prompter
from castiron.ir.dtypes import Array
from castiron.ir.schedule import Schedule
from castiron.machine import default_threads
from castiron.models.buffers import CONTEXT
from castiron.runtime.blueprint import Blueprint, LoadOptions
from castiron.runtime.files import Location, ModelFiles
from castiron.runtime.program import Program
from castiron.runtime.weights import load_weights
from castiron.train.blueprint import TrainingBlueprint
from castiron.train.options import TrainOptions

_FILES = ("model.h", "example.c", "model.o", "weights.bin")
_FOR_GENERATION = ("weights", "context", "chunk_tokens", "random_weights")
_FOR_TRAINING = ("precision", "clip", "momentum", "weight_decay", "dropout", "seed", "memory", "recompute")


def export_c(
    source: Location,
    out: Location,
    *,
    train: bool = False,
    isa: str | None = None,
    prefix: str = "castiron",
    adapter: Location | None = None,
    overwrite: bool = False,
    **options: Any,
) -> int:
    """Write model.h, model.o, weights.bin and example.c into a folder. Gives the context. docs/c.md has the options."""
    folder, chosen = user_path(out), host_target().isa if isa is None else ISAS.get(isa)
    if not chosen:
        raise CastironError(f"There is no instruction set {isa!r}. Choose from {', '.join(ISAS)}.")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", prefix) or prefix in ("pthread", "sched"):
        raise CastironError(f"prefix must be a C name of your own in lower case, such as my_model, not {prefix!r}.")
    if stray := options.keys() - {*_FOR_GENERATION, *_FOR_TRAINING}:
        raise CastironError(f"An export has no option {min(stray)!r}. Check its spelling.")
    if not train and (stray := options.keys() - {*_FOR_GENERATION}):
        raise CastironError(f"{min(stray)!r} is for training, which needs --train.")
    if folder.is_file() or not folder.parent.is_dir():
        raise CastironError(f"Cannot write {folder}. Give a folder's name, in a folder that exists.")
    if not overwrite and (taken := [name for name in _FILES if (folder / name).exists()]):
        raise CastironError(f"{folder / taken[0]} exists. Give another folder, or replace it with --overwrite.")

    files = ModelFiles.open(source, adapter, options.get("random_weights", False))
    backend = CpuBackend(least_target(chosen), default_threads())
    generation, training = _blueprints(files.fetched() if files.lacks_weights else files, backend, train, options)
    layout = Layout.of(generation.compiled, training.compiled if training else None, chosen)
    seed = training.options.seed if training else 0
    spans, offsets = _pack(layout, training or generation, backend, seed), Offsets(layout)
    checksum = weights_file.checksum(spans)
    export_id = int.from_bytes(hashlib.sha256(repr((checksum, offsets.globals, offsets.layers)).encode()).digest()[:8])

    prompter = Prompter(generation)
    facts = dict(name=prefix, NAME=prefix.upper(), isa=chosen, layout=layout, offsets=offsets, errors=Error)
    facts |= dict(prompter=prompter, training=training and training.options, prompt=_example_prompt(prompter))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("castiron.export.c"), trim_blocks=True, keep_trailing_newline=True
    )
    contents = [[templates.get_template(f"{name}.jinja").render(facts).encode()] for name in _FILES[:2]]
    contents.append([compile_library(layout, offsets, chosen, prefix, export_id, seed)])
    folder.mkdir(exist_ok=True)
    paths = [folder / name for name in _FILES]
    replace_files(dict(zip(paths, [*contents, weights_file.content(export_id, checksum, spans)], strict=True)))
    return prompter.context


def _blueprints(
    files: ModelFiles, backend: CpuBackend, train: bool, options: dict[str, Any]
) -> tuple[Blueprint, TrainingBlueprint | None]:
    loading, training = {name: options[name] for name in _FOR_GENERATION if name in options}, None
    if train and options.get("weights") and not files.adapter:
        raise CastironError("Training in full keeps f32 weights. Give --precision instead of --weights, or an adapter.")
    if train:
        given = {field.name: options[field.name] for field in fields(TrainOptions) if field.name in options}
        training = TrainingBlueprint.of(files, TrainOptions(**given, optimizer="sgd"), backend)
        loading |= dict(weights=training.weights, context=training.compiled.bounds[CONTEXT])
    return Blueprint.of(files, LoadOptions(**loading, max_batch=1), backend), training


def _pack(layout: Layout, blueprint: Blueprint | TrainingBlueprint, backend: CpuBackend, seed: int) -> list[Array]:
    """Loads the weights as a run would, but compiles no kernel, since this CPU may be unable to."""
    compiled, isa = (layout.training or layout.generation).compiled, backend.target.isa
    if isa.name not in usable_isas():
        backend = replace(backend, target=host_target()._replace(isa=_portable(isa)))
    program = Program(replace(compiled, backend=backend, schedule=Schedule(compiled.schedule.graph, [])))
    load_weights(program, blueprint.files.config, blueprint.stored, seed)
    return [program.arena.read(span) for span in layout.stored]


def _portable(isa: Isa) -> Isa:
    """The same panels, from no special instruction."""
    return replace(GENERIC, name=f"portable {isa.name}", lanes=isa.lanes, panel_vectors=isa.panel_vectors)


def _example_prompt(prompter: Prompter) -> list[int]:
    ids = prompter.tokenizer.encode("Once upon a time") if prompter.tokenizer else [1, 2, 3]
    return [each % prompter.vocab for each in ids][: prompter.context]
