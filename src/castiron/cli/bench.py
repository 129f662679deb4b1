"""`castiron bench`"""

from typing import Annotated

from typer import Option

from castiron.cli.options import Context, Device, Source, Threads, Weights
from castiron.generate.model import load


def bench(
    source: Source,
    prompt_tokens: Annotated[int | None, Option(help="The length of the prefill. Default: 512, if it fits.")] = None,
    new_tokens: Annotated[int | None, Option(help="How many tokens to decode. Default: 64, if they fit.")] = None,
    depth: Annotated[int, Option(help="How many tokens the cache holds when decode starts.")] = 0,
    repeats: Annotated[int, Option(help="The median of this many runs counts.")] = 3,
    profile: Annotated[bool, Option("--profile", help="Also list the kernels' times.")] = False,
    random_weights: Annotated[bool, Option("--random-weights", help="Needs only config.json.")] = False,
    device: Device = "auto",
    weights: Weights = None,
    context: Context = None,
    threads: Threads = None,
) -> None:
    """Time prefill and decode, as tokens a second and as a share of this machine's measured limits."""
    from rich.console import Console

    from castiron.report.bench import Benchmark

    model = load(source, device, weights, context, threads, prefix_cache=False, random_weights=random_weights)
    prompt_tokens = min(512, model.context - 1) if prompt_tokens is None else prompt_tokens
    new_tokens = min(64, model.context - 2) if new_tokens is None else new_tokens
    benchmark, console = Benchmark(model, prompt_tokens, new_tokens, depth, repeats), Console()
    console.print(benchmark.summary())
    if profile:
        console.print(*benchmark.profile())
