"""`castiron plan`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import command, echo, option

from castiron.cli.options import cache_options, model_options, refuse_rest, step_options, take
from castiron.errors import CastironError
from castiron.machine import format_bytes
from castiron.runtime.blueprint import Blueprint, LoadOptions
from castiron.runtime.fit import check_fit

if TYPE_CHECKING:
    from castiron.train.blueprint import TrainingBlueprint


@command()
@option("--json", "as_json", is_flag=True, help="Print every buffer, as JSON.")
@option("--html", metavar="FILE", help="Draw the plan, as a page that needs no network.")
@option("--profile", is_flag=True, help="Load the weights, and add each kernel's time to the page.")
@option("--train", is_flag=True, help="Plan training, within the memory budget.")
@model_options
@cache_options
@step_options
def plan(
    source: str,
    as_json: bool = False,
    html: str | None = None,
    profile: bool = False,
    train: bool = False,
    **given: Any,
) -> None:
    """Show the memory plan, without reading the weights."""
    from rich.console import Console  # Imported here, so that `run` starts sooner.

    from castiron.report import plan as report
    from castiron.report.page import page_path
    from castiron.train.blueprint import TrainingBlueprint
    from castiron.train.options import TrainOptions

    options = take(TrainOptions if train else LoadOptions, given)
    refuse_rest(given, "is for generation, not for --train" if train else "needs --train")
    if profile and html is None:
        raise CastironError("--profile needs --html FILE. For a profile in the terminal, use castiron bench --profile.")
    path = None if html is None else page_path(html)
    training = TrainingBlueprint.read(source, TrainOptions(**options)) if train else None
    blueprint = training or Blueprint.read(source, LoadOptions(**options))
    result, device = blueprint.compiled.plan, blueprint.compiled.backend.description
    if path:
        _draw(path, source, blueprint, profile)
    if as_json:
        choices = (
            {"micro_batch_tokens": training.micro_batch_tokens, "recompute": training.recompute} if training else {}
        )
        print(json.dumps({"device": device} | choices | report.as_json(result)))
    elif not path:
        Console().print(
            *report.as_tables(result),
            f"For the device {device}.",
            training.summary if training else "",
            highlight=False,
        )


def _draw(path: Path, title: str, blueprint: "Blueprint | TrainingBlueprint", profile: bool) -> None:
    from castiron.report.bench import Benchmark
    from castiron.report.page import write_page
    from castiron.report.page.growth import generation_growth, training_growth

    if isinstance(blueprint, Blueprint):
        if profile and blueprint.files.lacks_weights:  # The stored types can change the plan.
            check_fit(blueprint.compiled)
            blueprint = Blueprint.of(blueprint.files.fetched(), blueprint.options)
        results = Benchmark.of_generation(blueprint).run(1, profile) if profile else None
        growth, summary = generation_growth(blueprint), ""
    else:
        blueprint = blueprint.fetched() if profile else blueprint
        results = Benchmark.of_training(blueprint).run(1, profile) if profile else None
        growth, summary = training_growth(blueprint), blueprint.summary
    write_page(path, blueprint.compiled, title, summary, growth, results)
    echo(f"Wrote {path}: {format_bytes(path.stat().st_size)}.", err=True)
