"""The arguments that several commands share. An option that is not given does not reach its command."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import click
from click import argument, option
from click.core import ParameterSource

from castiron.errors import CastironError
from castiron.runtime.blueprint import LoadOptions

Command = Callable[..., None]


def _all(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, add: add(inner), reversed(decorators), command)


def only_given(command: Command) -> Command:
    @functools.wraps(command)
    def filtered(**arguments: Any) -> None:
        origin = click.get_current_context().get_parameter_source
        command(**{name: value for name, value in arguments.items() if origin(name) is not ParameterSource.DEFAULT})

    return filtered


model_options = _all(
    argument("source", metavar="MODEL"),
    option("--device", help="auto (the default), cpu, cuda, cuda:N, or reference for the slow NumPy back end."),
    option("--weights", help="Convert the weights while loading: f32, bf16, f16, q8_0 or q4_0."),
    option("--adapter", help="A PEFT LoRA adapter's folder or id."),
    option("--context", type=int, help="The most tokens in one sequence."),
    option("--threads", type=int, help="Default: one for each physical core that may be used."),
    option("--guard", is_flag=True, help="Check every kernel for stray reads and writes. Slow."),
    only_given,
)

cache_options = _all(
    option("--cache-tokens", type=int, help="The size of the cache that sequences share. Default: the context."),
    option("--max-batch", type=int, help=f"The most sequences in one step. Default: {LoadOptions.max_batch}."),
    option("--chunk-tokens", type=int, help="The most tokens in one step. Default: 512, or 2,048 on a GPU."),
)

draft_option = option("--draft", metavar="MODEL", help="A smaller model of the same family, to guess tokens ahead.")

# Those that change a training step's plan or speed.
step_options = _all(
    option("--lora", "lora_rank", type=int, metavar="RANK", help="Train a LoRA adapter instead of every weight."),
    option("--lora-targets", type=lambda text: text.split(","), metavar="A,B", help="Default: every linear layer."),
    option("--lora-dropout", type=float, help="Default: 0."),
    option("--batch-tokens", type=int, help="The tokens of one update. Default: 2,048, or fewer for little data."),
    option("--precision", help="bf16 (the default), which keeps f32 master weights, or f32."),
    option("--optimizer", help="adamw (the default) or sgd."),
    option("--momentum", type=float, help="For sgd. Default: 0."),
    option("--dropout", type=float, help="Sets every rate. Default: the config's."),
    option("--memory", metavar="SIZE", help="The budget, such as 6G. Default: three quarters of the device's."),
    option("--micro-batch-tokens", type=int, help="Default: the most that fit the budget."),
    option("--recompute/--no-recompute", help="Default: only if the budget needs it."),
    option("--random-weights", is_flag=True, help="Start from random weights, which needs only a config."),
)

too_long_option = option("--too-long", help="For a chat beyond the context: error (the default), skip or cut.")


def take(record: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that are fields of a dataclass from `given`, and return them."""
    return {field.name: given.pop(field.name) for field in fields(record) if field.name in given}


def refuse_rest(given: Mapping[str, Any], reason: str) -> None:
    for parameter in click.get_current_context().command.params:
        if parameter.name in given:
            raise CastironError(f"{parameter.opts[0]} {reason}.")
