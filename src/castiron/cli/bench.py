"""`castiron bench`"""

from dataclasses import replace

from click import command, option

from castiron.cli.options import model_options
from castiron.generate.model import Model
from castiron.generate.prompts import Prompter
from castiron.runtime.blueprint import Blueprint, LoadOptions


@command()
@model_options
@option("--prompt-tokens", type=int, help="The length of the prefill. Default: 512, if it fits.")
@option("--new-tokens", type=int, help="How many tokens to decode. Default: 64, if they fit.")
@option("--depth", default=0, help="How many tokens the cache holds when decode starts.")
@option("--repeats", default=3, help="The median of this many runs counts. Default: 3.")
@option("--profile", is_flag=True, help="Also list the kernels' times.")
@option("--random-weights", is_flag=True, help="Needs only the model's config.json.")
def bench(source: str, options: LoadOptions, profile: bool, **sizes: int) -> None:
    """Time prefill and decode against this machine's measured limits."""
    from rich.console import Console  # Imported here, so that `run` starts sooner.

    from castiron.report.bench import Benchmark, Workload

    blueprint = Blueprint.read(source, replace(options, prefix_cache=False))
    prompter = Prompter(blueprint)
    workload = Workload.within(prompter.context, **sizes)
    benchmark, console = Benchmark(Model(blueprint, prompter), workload), Console()
    console.print(benchmark.summary())
    if profile:
        console.print(*benchmark.profile())
