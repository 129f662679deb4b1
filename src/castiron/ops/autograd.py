"""What a call on tensors keeps for its backward pass, and that pass."""

import functools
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
_BROADCAST = {"mask", "residual", "residual1"}


def remember(ctx: Any, job: Job, tensors: Sequence[Tensor], numbers: Sequence[int], outputs: Sequence[Tensor]) -> None:
    shapes, count = {}, len(job.recipe.results)
    if not _UNREAD.isdisjoint(job.names):
        shapes = {name: each.shape for name, each in zip(job.names, tensors, strict=True) if name in _UNREAD}
        tensors = [each for name, each in zip(job.names, tensors, strict=True) if name not in _UNREAD]
    ctx.call = job, numbers, shapes, (outputs[0].shape, outputs[0].dtype) if count > 1 else None
    if len(outputs) > 1:
        ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *(outputs if type(job.recipe) is Attention else outputs[count:]))


@functools.lru_cache(1024)
def _backward_job(job: Job, kept: int, second: bool) -> Job:
    """It takes what was kept, then the first result's gradient once for each use, then any of the second's."""
    results, names = job.recipe.results, [name for name in job.names if name not in _UNREAD]
    names += results if type(job.recipe) is Attention else ()
    names += map(saved, range(kept - len(names)))
    names += [*(name for name in job.names if name in _UNREAD), *map(gradient_of, results[: 1 + second])]
    return Job(job.recipe, tuple(names), job.wanted, backward=True)


def differentiate(run: Runner, ctx: Any, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Gives each input's gradient."""
    (job, numbers, shapes, result_form), kept = ctx.call, ctx.saved_tensors
    first, second = incoming[0], [each for each in incoming[1 : len(job.recipe.results)] if each is not None]
    if first is None and not second:
        return [None] * len(job.names)
    if first is None:
        first = second[0].new_zeros(result_form[0], dtype=result_form[1])
    backward, tensors = _backward_job(job, len(kept), bool(second)), [*kept, *[first] * (len(shapes) + 1), *second]
    found = dict(zip(job.wanted, run(backward, tensors, numbers), strict=True))
    for name in _BROADCAST.intersection(found):
        found[name] = found[name].sum_to_size(
            shapes[name] if name in shapes else kept[backward.names.index(name)].shape
        )
    return list(map(found.get, job.names))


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
