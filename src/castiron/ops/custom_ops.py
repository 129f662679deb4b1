"""The operations as `torch.library` custom ops.

Each takes its tensors, their names, the names of those that need gradients, the numbers that go by value, and then
its recipe. It returns its results, and after them whatever its backward op needs. An op that ends in `_into` first
takes outputs to write, and returns the result if that is not among them.
"""

import typing
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from castiron.errors import CastironError
from castiron.ops.attending import Attention
from castiron.ops.autograd import Runner, differentiate, refuse_second_derivative, remember
from castiron.ops.calls import Job
from castiron.ops.masks import Drop, Mask
from castiron.ops.perceptron import Mlp

_NAMES: dict[Any, str] = {Mlp: "mlp", Attention: "attention", Drop: "dropout", Mask: "dropout_mask"}
_TYPES = {
    int: "int",
    bool: "bool",
    str: "str",
    int | None: "int?",
    float | None: "float?",
    tuple[float, ...]: "float[]",
}
_REGISTRY: Any = torch.library.Library("castiron", "DEF")  # type: ignore[no-untyped-call]


def dispatch(job: Job, tensors: Sequence[Tensor], numbers: Sequence[int], outs: int = 0) -> Sequence[Tensor]:
    """The last `outs` of the tensors are written."""
    name, recipe = _NAMES[type(job.recipe)], typing.cast(Sequence[Any], job.recipe)
    arguments = " ".join(job.names), " ".join(job.wanted), list(numbers), *recipe
    if outs:
        return [getattr(torch.ops.castiron, f"{name}_into")(list(tensors[-outs:]), list(tensors[:-outs]), *arguments)]
    made: Sequence[Tensor] = getattr(torch.ops.castiron, name + "_backward" * job.backward)(list(tensors), *arguments)
    return made


def _job(kind: Any, names: str, wanted: str, settings: Sequence[Any], backward: bool = False) -> Job:
    recipe = kind._make([tuple(each) if type(each) is list else each for each in settings])
    return Job(recipe, tuple(names.split()), tuple(wanted.split()), backward)


def _kernel(
    kind: Any,
    backward: bool,
    run: Runner,
    tensors: list[Tensor],
    names: str,
    wanted: str,
    numbers: list[int],
    *settings: Any,
) -> Sequence[Tensor]:
    return run(_job(kind, names, wanted, settings, backward), tensors, numbers)


def _writing_kernel(kind: Any, run: Runner, outs: list[Tensor], tensors: list[Tensor], *others: Any) -> Tensor:
    return (_kernel(kind, False, run, [*tensors, *outs], *others) or [outs[0].new_empty(0)])[0]


def _add_gradient(kind: Any, name: str) -> None:
    def setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, names, wanted, numbers, *settings = inputs
        job = _job(kind, names, wanted, settings)
        for name, each in zip(job.names, tensors, strict=True):
            if each.requires_grad and name not in job.wanted:
                raise CastironError(f"{name} requires a gradient, but is not among those that are wanted.")
        remember(ctx, job, tensors, numbers, output)
        ctx.mark_non_differentiable(*output[len(job.recipe.results) :])
        ctx.others = [[] if isinstance(each, list) and not each else None for each in inputs[1:]]

    def backward(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Any, ...]:
        return differentiate(dispatch, ctx, incoming), *ctx.others

    torch.library.register_autograd(f"castiron::{name}", backward, setup_context=setup, lib=_REGISTRY)
    torch.library.register_autograd(f"castiron::{name}_backward", refuse_second_derivative, lib=_REGISTRY)


def register(execute: Runner, pretend: Runner) -> None:
    for kind, name in _NAMES.items():
        fields = ", ".join(f"{_TYPES[hint]} {field}" for field, hint in typing.get_type_hints(kind).items())
        arguments, ops = f"Tensor[] tensors, str names, str wanted, SymInt[] numbers, {fields}", dict[str, Any]()
        if kind in (Mlp, Mask):
            ops[f"{name}_into(Tensor(a!)[] outs, {arguments}) -> Tensor"] = partial(_writing_kernel, kind)
        if kind is not Mask:
            ops[f"{name}({arguments}) -> Tensor[]"] = partial(_kernel, kind, False)
            ops[f"{name}_backward({arguments}) -> Tensor[]"] = partial(_kernel, kind, True)
        for schema, kernel in ops.items():
            defined = _REGISTRY.define(schema, tags=torch.Tag.pt2_compliant_tag)
            _REGISTRY.impl(defined, partial(kernel, execute), "CompositeExplicitAutograd")
            torch.library.register_fake(f"castiron::{defined}", partial(kernel, pretend), lib=_REGISTRY)
        if kind is not Mask:
            _add_gradient(kind, name)
