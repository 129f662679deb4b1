"""`castiron plan`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import command, echo, option

from castiron.cli.options import cache_options, model_options, refuse_rest, step_options, take
from castiron.errors import CastironError, user_path
from castiron.machine import format_bytes
from castiron.runtime.blueprint import Blueprint, LoadOptions
from castiron.runtime.compile import Compiled

if TYPE_CHECKING:
    from castiron.train.blueprint import TrainingBlueprint


@command()
@option("--json", "as_json", is_flag=True, help="Print every buffer, as JSON.")
@option("--html", metavar="FILE", help="Draw the plan, as a page that needs no network.")
@option("--profile", is_flag=True, help="Load the weights, and add each kernel's time to the page.")
@option("--graph", metavar="FILE", help="Write the specs, nodes, sizes and plan, as JSON that loads again.")
@option("--train", is_flag=True, help="Plan training, within the memory budget.")
@model_options
@cache_options
@step_options
def plan(
    source: str,
    as_json: bool = False,
    html: str | None = None,
    profile: bool = False,
    graph: str | None = None,
    **given: Any,
) -> None:
    """Show the memory plan, without reading the weights. MODEL may also be a graph that --graph wrote."""
    from castiron.report.graph_json import read_graph, write_graph  # Imported here, so that `run` starts sooner.
    from castiron.report.page import page_path, write_page
    from castiron.train.blueprint import TrainingBlueprint

    if profile and html is None:
        raise CastironError("--profile needs --html FILE. For a profile in the terminal, use castiron bench --profile.")
    if graph is not None and not graph.lower().endswith(".json"):
        raise CastironError(f"--graph takes a name that ends in .json, not {graph!r}.")
    path, training = None if html is None else page_path(html), None
    if source.lower().endswith(".json") and not Path(source).is_dir():
        refuse_rest(given | {"profile": 1} if profile else given, "is for a model, and a graph is settled already")
        compiled = read_graph(source)
        if path:
            write_page(path, compiled, source)
    else:
        blueprint = _blueprint(source, given)
        blueprint = blueprint.fetched() if profile else blueprint  # The stored types can change the plan.
        compiled, training = blueprint.compiled, blueprint if isinstance(blueprint, TrainingBlueprint) else None
        if path:
            _draw(path, source, blueprint, profile)
    if graph:
        write_graph(compiled, graph)
    for written in (user_path(each) for each in (path, graph) if each):
        echo(f"Wrote {written}: {format_bytes(written.stat().st_size)}.", err=True)
    if as_json or not (path or graph):
        _show(compiled, training, as_json)


def _blueprint(source: str, given: dict[str, Any]) -> "Blueprint | TrainingBlueprint":
    from castiron.train.blueprint import TrainingBlueprint
    from castiron.train.options import TrainOptions

    train = given.pop("train", False)
    options = take(TrainOptions if train else LoadOptions, given)
    refuse_rest(given, "is for generation, not for --train" if train else "needs --train")
    if train:
        return TrainingBlueprint.read(source, TrainOptions(**options))
    return Blueprint.read(source, LoadOptions(**options))


def _show(compiled: Compiled, training: "TrainingBlueprint | None", as_json: bool) -> None:
    from rich.console import Console

    from castiron.report import plan as report

    device = compiled.backend.description
    if as_json:
        choices = {name: getattr(training, name) for name in ("micro_batch_tokens", "recompute") if training}
        print(json.dumps({"device": device} | choices | report.as_json(compiled.plan)))
    else:
        summary = training.summary if training else ""
        Console().print(*report.as_tables(compiled.plan), f"For the device {device}.", summary, highlight=False)


def _draw(path: Path, title: str, blueprint: "Blueprint | TrainingBlueprint", profile: bool) -> None:
    from castiron.report.bench import Benchmark
    from castiron.report.page import write_page
    from castiron.report.page.growth import generation_growth, training_growth

    if isinstance(blueprint, Blueprint):
        results = Benchmark.of_generation(blueprint).run(1, profile) if profile else None
        growth, summary = generation_growth(blueprint), ""
    else:
        results = Benchmark.of_training(blueprint).run(1, profile) if profile else None
        growth, summary = training_growth(blueprint), blueprint.summary
    write_page(path, blueprint.compiled, title, summary, growth, results)
