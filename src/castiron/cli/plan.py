"""`castiron plan`"""

import json

from click import command, option

from castiron.cli.options import model_options
from castiron.runtime.blueprint import Blueprint, LoadOptions


@command()
@model_options
@option("--json", "as_json", is_flag=True, help="Print every buffer, as JSON.")
def plan(source: str, options: LoadOptions, as_json: bool) -> None:
    """Show the memory plan, without reading the weights."""
    from rich.console import Console  # Imported here, so that `run` starts sooner.

    from castiron.report import plan as report

    result = Blueprint.read(source, options).compiled.plan
    if as_json:
        print(json.dumps(report.as_json(result)))
    else:
        Console().print(*report.as_tables(result))
