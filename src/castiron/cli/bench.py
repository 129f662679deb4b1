"""`castiron bench`"""

from typing import Any

from click import command, option

from castiron.cli.options import cache_options, model_options, refuse_rest, step_options, take
from castiron.runtime.blueprint import Blueprint, LoadOptions


@command()
@option("--train", is_flag=True, help="Time training steps instead.")
@option("--prompt-tokens", type=int, help="The length of the prefill. Default: 512, if it fits.")
@option("--new-tokens", type=int, help="How many tokens to decode. Default: 64, if they fit.")
@option("--depth", type=int, help="How many tokens the cache holds when decode starts.")
@option("--sample-tokens", type=int, help="The length of each training sample. Default: 512, if it fits.")
@option("--repeats", type=int, help="The median of this many runs counts. Default: 3.")
@option("--profile", is_flag=True, help="Also list the kernels' times.")
@model_options
@cache_options
@step_options
def bench(source: str, train: bool = False, profile: bool = False, repeats: int = 3, **given: Any) -> None:
    """Time prefill and decode, or training, against this machine's measured limits."""
    from rich.console import Console  # Imported here, so that `run` starts sooner.

    from castiron.report import bench as report
    from castiron.train.blueprint import TrainingBlueprint
    from castiron.train.options import TrainOptions

    options = take(TrainOptions if train else LoadOptions, given)
    sizes = {name: given.pop(name, None) for name in (["sample_tokens"] if train else report.Workload._fields)}
    refuse_rest(given, "is for generation, not for --train" if train else "needs --train")
    if train:
        training = TrainingBlueprint.read(source, TrainOptions(**{"context": sizes["sample_tokens"]} | options))
        benchmark = report.Benchmark.of_training(training, **sizes)
    else:
        benchmark = report.Benchmark.of_generation(Blueprint.read(source, LoadOptions(**options)), **sizes)
    Console().print(*report.as_tables(benchmark.run(repeats, profile)))
