"""Runs an operation on arrays. All that follows from their shapes, strides and types is worked out once."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from castiron.backends import Backend
from castiron.errors import CastironError
from castiron.ir.buffers import Borrowed
from castiron.ir.dims import substitute
from castiron.ir.dtypes import DType
from castiron.ir.graph import Graph
from castiron.ops.graphs import Boundary, backward_graph, forward_graph
from castiron.ops.layouts import View, borrow, new_strides, overlaps_itself, seen_by_graph, sizes_of
from castiron.ops.library import Data, Facts, Library
from castiron.ops.memory import advise, workspace
from castiron.ops.recipe import ARGUMENTS, DTYPE_NAMES, DTYPES, NUMBERS, Lying, Operand, Recipe, Use, gradient_of
from castiron.runtime.devices import open_backend
from castiron.runtime.function import Function, Sized

_MOST_PLANS = 4096
_FEW_VALUES = 1 << 15  # Waking other threads takes longer than work on so few.


class Job(NamedTuple):
    recipe: Recipe
    names: tuple[str, ...]  # Of the arrays that are given, which may include outputs.
    wanted: tuple[str, ...] = ()  # The inputs that have gradients.
    backward: bool = False


def describe(job: Job, operands: Sequence[Operand]) -> tuple[Boundary, dict[str, Use]]:
    """Checks the operands, and gives the graph with the use of each of its inputs and outputs."""
    recipe, given = (
        job.recipe,
        {each.name: each._replace(name=ARGUMENTS.get(each.name, each.name)) for each in operands},
    )
    uses = recipe.check(given)
    forms, sizes = tuple((name, use.axes, use.dtype) for name, use in uses.items()), sizes_of(uses)
    if job.backward:
        reached = tuple(name for name in recipe.results if gradient_of(name) in given)
        boundary = backward_graph(recipe, forms, job.wanted, reached)
    else:
        boundary = forward_graph(recipe, forms, job.wanted)
    exact = {name: uses[name] for name in recipe.results} | {gradient_of(name): use for name, use in uses.items()}
    for name, buffer in (boundary.inputs | boundary.outputs).items():
        if name not in (*uses, *exact, *NUMBERS):
            _, _, axes, dtype, *_ = boundary.graph.buffers[buffer]
            exact[name] = Use(tuple(substitute(each, sizes) for each in axes), axes, dtype, Lying.BY_ROWS)
    for name in given.keys() & exact.keys():
        use = exact[name]
        fits = given[name].shape == use.shape and DTYPES.get(given[name].dtype) == use.dtype
        given[name].require(fits, f"be {DTYPE_NAMES[use.dtype]} {list(use.shape)}")
    return boundary, uses | exact


class _New(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    zeroed: bool
    size: int  # In bytes.


class _Plan(NamedTuple):
    """Addresses are counted through the given arrays, the new ones and the numbers."""

    device: str
    new: list[_New]
    outs: list[int]  # The given arrays that are written.
    reaches: list[tuple[int, int]]  # The bytes that each given array touches, from its address.
    copied: dict[int, _New]  # Those that kernels cannot take as they lie.
    code: Sized | None = None
    order: Sequence[int] = ()


_plans: dict[Hashable, _Plan] = {}
backend_for = functools.cache(open_backend)


def forget() -> None:
    _plans.clear()
    _function.cache_clear()


def execute(library: Library, job: Job, arrays: Sequence[Data], numbers: Sequence[int]) -> list[Data]:
    """Gives the outputs that are not among `arrays`."""
    addresses, threads = list(map(library.address, arrays)), library.threads()
    key = job, threads, *map(library.fingerprint, arrays), *[address & 15 for address in addresses]
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _plan(job, list(map(library.facts, arrays)), addresses, threads)
    if copied := plan.copied or (plan.outs and _clashes(plan, addresses, library, arrays)):
        return _execute_on_copies(library, job, arrays, numbers, plan._replace(copied=copied))

    made = []
    for shape, dtype, strides, zeroed, size in plan.new:
        made.append(array := library.new(shape, dtype, plan.device, strides))
        addresses.append(library.address(array))
        advise(plan.device, addresses[-1], size)
        if zeroed:
            array[...] = 0
    if plan.code:
        addresses += numbers
        _owner, start = workspace(library, plan.device, plan.code.workspace_bytes)
        borrowed = [addresses[index] for index in plan.order]
        plan.code.run(borrowed + [start + offset for offset in plan.code.offsets], library.stream(plan.device))
    return made


def _clashes(plan: _Plan, addresses: Sequence[int], library: Library, arrays: Sequence[Data]) -> dict[int, _New]:
    """The outputs that may share bytes with another array."""
    spans = [(address + low, address + high) for address, (low, high) in zip(addresses, plan.reaches, strict=True)]
    return {
        index: _like(library.facts(arrays[index]))
        for index in plan.outs
        if sum(low < spans[index][1] and spans[index][0] < high for low, high in spans) > 1
    }


def _execute_on_copies(
    library: Library, job: Job, arrays: Sequence[Data], numbers: Sequence[int], plan: _Plan
) -> list[Data]:
    standing = list(arrays)
    for index, (shape, dtype, *_) in plan.copied.items():
        standing[index] = library.new(shape, dtype, plan.device)
        if index not in plan.outs:
            standing[index][...] = arrays[index]
    made = execute(library, job, standing, numbers)
    for index in plan.copied.keys() & plan.outs:
        arrays[index][...] = standing[index]
    return made


def _like(facts: Facts) -> _New:
    return _New(facts.shape, facts.dtype, (), False, 0)


def require_one_device(names: Sequence[str], devices: Sequence[object]) -> None:
    for name, device in zip(names, devices, strict=True):
        if device != devices[0]:
            first, own = (ARGUMENTS.get(each, each) for each in (names[0], name))
            raise CastironError(f"{own} is on the device {device}, but {first} is on {devices[0]}.")


def _check_places(names: Sequence[str], facts: Sequence[Facts], written: Sequence[int]) -> str:
    """Gives their device."""
    device = facts[0].device
    require_one_device(names, [each.device for each in facts])
    if device.split(":")[0] not in ("cpu", "cuda"):
        raise CastironError(f"{names[0]} is on the device {device}. Move it to cpu or cuda.")
    for index, (name, each) in enumerate(zip(names, facts, strict=True)):
        if index in written and (
            not each.writable or (each.strides and overlaps_itself(View(each.shape, each.strides)))
        ):
            raise CastironError(f"{name} must be writable, with a place of its own for each element.")
    return device


def _plan(job: Job, facts: Sequence[Facts], addresses: Sequence[int], threads: int | None) -> _Plan:
    boundary, uses = describe(
        job, [Operand(name, each.shape, each.dtype) for name, each in zip(job.names, facts, strict=True)]
    )
    outs = [index for index, name in enumerate(job.names) if name in boundary.outputs]
    device = _check_places([ARGUMENTS.get(name, name) for name in job.names], facts, outs)
    empty = 0 in uses["result"].shape
    new = {
        name: _new(uses[name], empty or name == gradient_of("mask"))
        for name in boundary.outputs
        if name not in job.names
    }
    views = [View(each.shape, each.strides or ()) for each in facts] + [
        View(each.shape, each.strides) for each in new.values()
    ]
    reaches = [_reach(each) for each in facts]
    plan = _Plan(device, list(new.values()), outs, reaches, {})
    if empty:
        return plan

    few = sum(math.prod(view.shape) for view in views) < _FEW_VALUES
    backend = backend_for(device, 1 if few or device != "cpu" else threads)
    names, sizes, layouts = [*job.names, *new], sizes_of(uses), dict[str, Borrowed]()
    buffers = boundary.inputs | boundary.outputs
    for index, name in enumerate(names):
        if name in buffers:
            plain = index >= len(facts) or facts[index].strides is not None
            view, address = (
                seen_by_graph(views[index], uses[name]) if plain else None,
                [*addresses, *[0] * len(new)][index],
            )
            if found := view and borrow(name, view, uses[name], address, backend.traits.tiled):
                layouts[buffers[name]] = found[0]
                sizes |= found[1]
            else:
                plan.copied[index] = _like(facts[index]._replace(shape=uses[name].shape))
    if plan.copied:
        return plan
    layouts |= {name: Borrowed(()) for name in NUMBERS if name in buffers and name not in names}
    function = _function(boundary.graph, tuple(layouts.items()), backend, next(iter(uses.values())).dtype)
    places = {buffers.get(name): index for index, name in reversed(list(enumerate([*names, *NUMBERS])))}
    return plan._replace(code=function.at(sizes), order=[places[buffer] for buffer in function.borrowed])


def _new(use: Use, zeroed: bool) -> _New:
    return _New(use.shape, DTYPE_NAMES[use.dtype], new_strides(use), zeroed, use.dtype.nbytes(math.prod(use.shape)))


def _reach(facts: Facts) -> tuple[int, int]:
    low, high = (
        View(facts.shape, facts.strides).reach() if facts.strides is not None and 0 not in facts.shape else (0, 0)
    )
    return DTYPES[facts.dtype].nbytes(low), DTYPES[facts.dtype].nbytes(high)


@functools.lru_cache(1024)
def _function(graph: Graph, layouts: tuple[tuple[str, Borrowed], ...], backend: Backend, dtype: DType) -> Function:
    borrowed = {name: graph.buffers[name]._replace(borrowed=layout) for name, layout in layouts}
    return Function(Graph(graph.buffers | borrowed, graph.nodes), backend, dtype)
