"""The arguments that several commands share."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from click import argument, option

from castiron.runtime.blueprint import LoadOptions

_MODEL_OPTIONS = (
    argument("source", metavar="MODEL"),
    option("--device", help="auto (the default), cpu, or reference for the slow NumPy back end."),
    option("--weights", help="Convert the weights while loading: f32, bf16, f16 or q8_0."),
    option("--context", type=int, help="The most tokens in one sequence. Default: the model's limit, up to 8,192."),
    option("--threads", type=int, help="Default: one for each physical core that may be used."),
    option("--cache-tokens", type=int, help="The size of the cache that sequences share. Default: the context."),
    option("--max-batch", type=int, help=f"The most sequences in one step. Default: {LoadOptions.max_batch}."),
    option("--chunk-tokens", type=int, help=f"The most tokens in one step. Default: {LoadOptions.chunk_tokens}."),
    option("--guard", is_flag=True, help="Check every kernel for stray reads and writes. Slow."),
)


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds MODEL and the options of `castiron.load`, which the command gets as `source` and `options`."""

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        given = {field.name: arguments.pop(field.name, None) for field in fields(LoadOptions)}
        command(options=LoadOptions(**{name: value for name, value in given.items() if value is not None}), **arguments)

    return functools.reduce(lambda inner, add: add(inner), reversed(_MODEL_OPTIONS), gathered)
