"""What a call on tensors keeps for its backward pass, and that pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from castiron.errors import CastironError
from castiron.ops.attending import Attention
from castiron.ops.calls import Job
from castiron.ops.recipe import gradient_of, saved

Runner = Callable[[Job, Sequence[Tensor], Sequence[int]], Sequence[Tensor]]

# Backward needs only the shapes of these. Keeping them would hold memory, and forbid changing them in place.
_UNREAD = {"x", "residual"}


def remember(ctx: Any, job: Job, tensors: Sequence[Tensor], numbers: Sequence[int], outputs: Sequence[Tensor]) -> None:
    shapes, count = {}, len(job.recipe.results)
    if not _UNREAD.isdisjoint(job.names):
        shapes = {name: each.shape for name, each in zip(job.names, tensors, strict=True) if name in _UNREAD}
        tensors = [each for name, each in zip(job.names, tensors, strict=True) if name not in _UNREAD]
    ctx.call = job, numbers, shapes, (outputs[0].shape, outputs[0].dtype) if count > 1 else None
    if len(outputs) > 1:
        ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *(outputs if type(job.recipe) is Attention else outputs[count:]))


def differentiate(run: Runner, ctx: Any, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Gives each input's gradient."""
    (job, numbers, shapes, result_form), kept = ctx.call, ctx.saved_tensors
    results = job.recipe.results
    reached = {gradient_of(name): each for name, each in zip(results, incoming, strict=False) if each is not None}
    if not reached:
        return [None] * len(job.names)
    names = [name for name in job.names if name not in _UNREAD]
    names += results if type(job.recipe) is Attention else ()
    names += map(saved, range(len(kept) - len(names)))
    if (first := incoming[0]) is None:
        first = next(iter(reached.values())).new_zeros(result_form[0], dtype=result_form[1])
    stand_ins = dict.fromkeys([gradient_of("result"), *shapes], first)
    given = dict(zip(names, kept, strict=True)) | reached | stand_ins
    gradients = run(Job(job.recipe, tuple(given), job.wanted, backward=True), list(given.values()), numbers)
    found = dict(zip(job.wanted, gradients, strict=True))
    return [_summed(found[name], shapes.get(name, given[name].shape)) if name in found else None for name in job.names]


def _summed(gradient: Tensor, shape: torch.Size) -> Tensor:
    return gradient if gradient.shape == shape else gradient.sum_to_size(shape)


class Eager(torch.autograd.Function):
    """The custom ops' rule without the dispatcher, which takes longer than a small kernel does."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Runner, Runner, Job, Sequence[int]], *tensors: Tensor) -> tuple[Tensor, ...]:
        execute, ctx.run, job, numbers = call
        outputs = execute(job, tensors, numbers)
        remember(ctx, job, tensors, numbers, outputs)
        return tuple(outputs[: len(job.recipe.results)])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *differentiate(ctx.run, ctx, incoming)


def refuse_second_derivative(ctx: Any, *incoming: Any) -> None:
    raise CastironError("Castiron's operations have no second derivative.")


# `Function.apply` first looks for functorch's wrappers, which the caller has ruled out, and that doubles its cost.
apply_eagerly: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, Eager).apply
