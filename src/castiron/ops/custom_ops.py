"""The operations as `torch.library` custom ops.

Each takes its tensors, their names, the names of those that need gradients, the numbers that go by value, and then
its recipe. It returns its results, and after them whatever its backward op needs.
"""

import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from castiron.errors import CastironError
from castiron.ops.attending import Attention
from castiron.ops.calls import Job, describe, execute, require_one_device
from castiron.ops.layouts import new_strides
from castiron.ops.library import Library
from castiron.ops.masks import Drop, Mask
from castiron.ops.perceptron import Mlp
from castiron.ops.recipe import DTYPE_NAMES, Operand, gradient_of, saved

_NAMES: dict[Any, str] = {Mlp: "mlp", Attention: "attention", Drop: "dropout", Mask: "dropout_mask"}
_TYPES = {
    int: "int",
    bool: "bool",
    str: "str",
    int | None: "int?",
    float | None: "float?",
    tuple[float, ...]: "float[]",
}
_REGISTRY = torch.library.Library("castiron", "DEF")  # type: ignore[no-untyped-call]
# Backward needs only the shapes of these. Keeping them would hold memory, and forbid changing them in place.
_UNREAD = "x", "residual"
_REREAD = {Attention: 2}  # How many of its results backward reads.


class Ops(NamedTuple):
    forward: Any
    backward: Any
    into: Any  # Takes outputs to write first. Returns the result, if that is not among them.


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _pretend(library: Library, job: Job, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    operands = [
        Operand(name, tuple(each.shape), dtype_name(each)) for name, each in zip(job.names, tensors, strict=True)
    ]
    require_one_device(job.names, [each.device for each in tensors])
    boundary, uses = describe(job, operands)
    made = (uses[name] for name in boundary.outputs if name not in job.names)
    return [library.new(use.shape, DTYPE_NAMES[use.dtype], tensors[0].device, new_strides(use)) for use in made]


def _execute(library: Library, job: Job, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    if tensors[0].is_cuda and tensors[0].get_device() != torch.cuda.current_device():
        with torch.cuda.device(tensors[0].device):  # Launching makes a GPU the current one.
            return execute(library, job, tensors, numbers)
    return execute(library, job, tensors, numbers)


def _define(kind: Any, name: str, schema: str, kernel: Callable[[Any], Callable[..., Any]]) -> Any:
    fields = ", ".join(f"{_TYPES[hint]} {field}" for field, hint in typing.get_type_hints(kind).items())
    _REGISTRY.define(
        name + schema.format(f"Tensor[] tensors, str names, str wanted, SymInt[] numbers, {fields}"),
        tags=torch.Tag.pt2_compliant_tag,
    )  # type: ignore[no-untyped-call]
    _REGISTRY.impl(name, kernel(_execute), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"castiron::{name}", kernel(_pretend), lib=_REGISTRY)
    return getattr(torch.ops.castiron, name).default


def _register(library: Library, kind: Any) -> Ops:
    def plain(run: Any, backward: bool = False) -> Callable[..., list[Tensor]]:
        def kernel(tensors: list[Tensor], names: str, wanted: str, numbers: list[int], *settings: Any) -> Any:
            return run(
                library,
                Job(_recipe(kind, settings), tuple(names.split()), tuple(wanted.split()), backward),
                tensors,
                numbers,
            )

        return kernel

    def writing(run: Any) -> Callable[..., Tensor]:
        def kernel(outs: list[Tensor], tensors: list[Tensor], *others: Any) -> Tensor:
            return (plain(run)([*tensors, *outs], *others) or [outs[0].new_empty(0)])[0]

        return kernel

    name, forward, backward, into = _NAMES[kind], None, None, None
    if kind in (Mlp, Mask):
        into = _define(kind, f"{name}_into", "(Tensor(a!)[] outs, {}) -> Tensor", writing)
    if kind is not Mask:
        forward = _define(kind, name, "({}) -> Tensor[]", plain)
        backward = _define(kind, f"{name}_backward", "({}) -> Tensor[]", lambda run: plain(run, backward=True))
        rule = _Rule(kind, backward)
        torch.library.register_autograd(forward, rule.differentiate, setup_context=rule.remember, lib=_REGISTRY)
        torch.library.register_autograd(backward, _refuse_second_derivative, lib=_REGISTRY)
    return Ops(forward, backward, into)


def _recipe(kind: Any, settings: Sequence[Any]) -> Any:
    return kind._make([tuple(each) if type(each) is list else each for each in settings])


def _refuse_second_derivative(context: Any, *gradients: Any) -> None:
    raise CastironError("Castiron's operations have no second derivative.")


class _Rule(NamedTuple):
    kind: Any
    backward: Any

    def remember(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, names, wanted, *ctx.rest = inputs
        given, results = dict(zip(names.split(), tensors, strict=True)), _recipe(self.kind, ctx.rest[1:]).results
        if unready := [name for name, each in given.items() if each.requires_grad and name not in wanted.split()]:
            raise CastironError(f"{unready[0]} requires a gradient, which it cannot have here. Detach it.")
        kept = {name: each for name, each in given.items() if name not in _UNREAD}
        kept |= zip(results[: _REREAD.get(self.kind, 0)], output, strict=False)
        kept |= {saved(index): each for index, each in enumerate(output[len(results) :])}
        ctx.shapes, ctx.kept, ctx.wanted, ctx.results = (
            {name: each.shape for name, each in given.items()},
            list(kept),
            wanted,
            results,
        )
        ctx.result = output[0].shape, output[0].dtype
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[len(results) :])
        ctx.save_for_backward(*kept.values())

    def differentiate(self, ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Any, ...]:
        given, found = dict(zip(ctx.kept, ctx.saved_tensors, strict=True)), {}
        if reached := {
            gradient_of(name): each for name, each in zip(ctx.results, incoming, strict=False) if each is not None
        }:
            if (first := incoming[0]) is None:
                first = next(iter(reached.values())).new_zeros(ctx.result[0], dtype=ctx.result[1])
            given |= reached | dict.fromkeys(
                [gradient_of("result"), *(name for name in _UNREAD if name in ctx.shapes)], first
            )
            gradients = self.backward(list(given.values()), " ".join(given), ctx.wanted, *ctx.rest)
            found = {
                name: each.sum_to_size(ctx.shapes[name])
                for name, each in zip(ctx.wanted.split(), gradients, strict=True)
            }
        others = [[None] * len(each) if isinstance(each, list) and not each else None for each in ctx.rest]
        return [found.get(name) for name in ctx.shapes], None, None, *others


def register(library: Library) -> dict[Any, Ops]:
    return {kind: _register(library, kind) for kind in _NAMES}
