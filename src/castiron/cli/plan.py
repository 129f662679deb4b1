"""`castiron plan`"""

import json
from typing import Any

from click import command, option

from castiron.cli.options import cache_options, model_options, refuse_rest, step_options, take
from castiron.runtime.blueprint import Blueprint, LoadOptions


@command()
@option("--json", "as_json", is_flag=True, help="Print every buffer, as JSON.")
@option("--train", is_flag=True, help="Plan training, within the memory budget.")
@model_options
@cache_options
@step_options
def plan(source: str, as_json: bool = False, train: bool = False, **given: Any) -> None:
    """Show the memory plan, without reading the weights."""
    from rich.console import Console  # Imported here, so that `run` starts sooner.

    from castiron.report import plan as report
    from castiron.train.blueprint import TrainingBlueprint
    from castiron.train.options import TrainOptions

    options = take(TrainOptions if train else LoadOptions, given)
    refuse_rest(given, "is for generation, not for --train" if train else "needs --train")
    training = TrainingBlueprint.read(source, TrainOptions(**options)) if train else None
    compiled = (training or Blueprint.read(source, LoadOptions(**options))).compiled
    result, device = compiled.plan, compiled.backend.description
    if as_json:
        choices = (
            {"micro_batch_tokens": training.micro_batch_tokens, "recompute": training.recompute} if training else {}
        )
        print(json.dumps({"device": device} | choices | report.as_json(result)))
    else:
        Console().print(
            *report.as_tables(result),
            f"For the device {device}.",
            training.summary if training else "",
            highlight=False,
        )
