"""`castiron plan`"""

import json
from typing import Annotated

from typer import Option

from castiron.cli.options import Context, Device, Source, Threads, Weights
from castiron.runtime.blueprint import Blueprint, LoadOptions


def plan(
    source: Source,
    as_json: Annotated[bool, Option("--json", help="Print every buffer, as JSON.")] = False,
    device: Device = "auto",
    weights: Weights = None,
    context: Context = None,
    threads: Threads = None,
    cache_tokens: Annotated[int | None, Option(help="The cache that sequences share. Default: the context.")] = None,
    max_batch: Annotated[int, Option(help="The most sequences in one step.")] = LoadOptions.max_batch,
    chunk_tokens: Annotated[int, Option(help="The most tokens in one step.")] = LoadOptions.chunk_tokens,
) -> None:
    """Show the memory plan, without reading the weights."""
    from rich.console import Console

    from castiron.report import plan as report

    options = LoadOptions(
        device=device,
        weights=weights,
        context=context,
        threads=threads,
        cache_tokens=cache_tokens,
        max_batch=max_batch,
        chunk_tokens=chunk_tokens,
    )
    result = Blueprint.read(source, options).compiled.plan
    if as_json:
        print(json.dumps(report.as_json(result)))
    else:
        Console().print(*report.as_tables(result))
