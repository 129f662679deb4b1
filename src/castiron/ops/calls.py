"""Runs an operation on arrays. All that follows from their shapes, strides and types is worked out once."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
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
from castiron.ops.memory import HUGE, prefer_huge_pages, workspace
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


class _Plan(NamedTuple):
    """Addresses are counted through the given arrays, the new ones and the numbers."""

    device: str
    new: list[Callable[[], Data]]
    large: list[tuple[int, int]]  # The addresses of new arrays that are worth huge pages, and their bytes.
    zeroed: list[int]  # Among the new ones.
    outs: list[int]  # The given arrays that are written.
    reaches: list[tuple[int, int]]  # The bytes that each given array touches, from its address.
    copied: dict[int, Sequence[int]]  # Those that kernels cannot take as they lie, and their copies' shapes.
    code: Sized | None = None
    order: Sequence[int] = ()


_plans: dict[Hashable, _Plan] = {}
backend_for = functools.cache(open_backend)


def forget() -> None:
    _plans.clear()
    _function.cache_clear()


def execute(library: Library, job: Job, arrays: Sequence[Data], numbers: Sequence[int]) -> list[Data]:
    """Gives the outputs that are not among `arrays`."""
    addresses = list(map(library.address, arrays))
    if 0 in addresses:
        arrays = [
            x if at else library.backed(name, x) for name, x, at in zip(job.names, arrays, addresses, strict=True)
        ]
        addresses = list(map(library.address, arrays))
    key = job, library.threads(), *map(library.fingerprint, arrays), *[address & 15 for address in addresses]
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _plan(library, job, arrays, addresses)
    if copied := plan.copied or (plan.outs and _clashes(plan, addresses, arrays)):
        return _execute_on_copies(library, job, arrays, numbers, plan._replace(copied=copied))

    made = [make() for make in plan.new]
    addresses += map(library.address, made)
    for index, size in plan.large:
        prefer_huge_pages(addresses[index], size)
    for index in plan.zeroed:
        made[index][...] = 0
    if plan.code:
        run, offsets, size = plan.code
        addresses += numbers
        arguments = [addresses[index] for index in plan.order]
        if size:
            _owner, start = workspace(library, plan.device, size)
            arguments += [start + offset for offset in offsets]
        run(arguments, library.stream(plan.device))
    return made


def _clashes(plan: _Plan, addresses: Sequence[int], arrays: Sequence[Data]) -> dict[int, Sequence[int]]:
    """The outputs that may share bytes with another array."""
    spans = [(address + low, address + high) for address, (low, high) in zip(addresses, plan.reaches, strict=True)]
    return {
        index: arrays[index].shape
        for index in plan.outs
        if sum(low < spans[index][1] and spans[index][0] < high for low, high in spans) > 1
    }


def _execute_on_copies(
    library: Library, job: Job, arrays: Sequence[Data], numbers: Sequence[int], plan: _Plan
) -> list[Data]:
    standing = list(arrays)
    for index, shape in plan.copied.items():
        standing[index] = library.new(shape, library.facts(arrays[index]).dtype, plan.device)
        if index not in plan.outs:
            standing[index][...] = arrays[index]
    made = execute(library, job, standing, numbers)
    for index in plan.copied.keys() & plan.outs:
        arrays[index][...] = standing[index]
    return made


def require_one_device(names: Sequence[str], devices: Sequence[object]) -> None:
    for name, device in zip(names, devices, strict=True):
        if device != devices[0]:
            first, own = (ARGUMENTS.get(each, each) for each in (names[0], name))
            raise CastironError(f"{own} is on the device {device}, but {first} is on {devices[0]}.")


def _check_places(facts: Mapping[str, Facts], written: Collection[str]) -> str:
    """Gives their device."""
    require_one_device(list(facts), [each.device for each in facts.values()])
    for name, (shape, strides, _, device, writable) in facts.items():
        if device.split(":")[0] not in ("cpu", "cuda"):
            raise CastironError(f"{ARGUMENTS.get(name, name)} is on the device {device}. Move it to cpu or cuda.")
        if name in written and (not writable or (strides and overlaps_itself(View(shape, strides)))):
            raise CastironError(f"{ARGUMENTS[name]} must be writable, with a place of its own for each element.")
    return device


def _plan(library: Library, job: Job, arrays: Sequence[Data], addresses: Sequence[int]) -> _Plan:
    facts = dict(zip(job.names, map(library.facts, arrays), strict=True))
    boundary, uses = describe(job, [Operand(name, each.shape, each.dtype) for name, each in facts.items()])
    device, empty = _check_places(facts, boundary.outputs), 0 in uses["result"].shape
    new = {name: uses[name] for name in boundary.outputs if name not in facts}
    names, sizes = [*facts, *new], [use.dtype.nbytes(math.prod(use.shape)) for use in new.values()]
    plan = _Plan(
        device,
        new=[library.maker(use.shape, DTYPE_NAMES[use.dtype], device, new_strides(use)) for use in new.values()],
        large=[(index, size) for index, size in enumerate(sizes, len(facts)) if size >= HUGE and device == "cpu"],
        zeroed=[index for index, name in enumerate(new) if empty or name == gradient_of("mask")],
        outs=[index for index, name in enumerate(facts) if name in boundary.outputs],
        reaches=list(map(_reach, facts.values())),
        copied={},
    )
    if empty:
        return plan

    few = sum(math.prod(uses[name].shape) for name in names) < _FEW_VALUES
    backend = backend_for(device, 1 if few or device != "cpu" else library.threads())
    lying = [(each.shape, each.strides) for each in facts.values()] + [
        (use.shape, new_strides(use)) for use in new.values()
    ]
    buffers, values, layouts = boundary.inputs | boundary.outputs, sizes_of(uses), dict[str, Borrowed]()
    for index, (name, (shape, strides), address) in enumerate(
        zip(names, lying, [*addresses, *[0] * len(new)], strict=True)
    ):
        view = None if strides is None else seen_by_graph(View(shape, strides), uses[name])
        if name in buffers and (found := view and borrow(name, view, uses[name], address, backend.traits.tiled)):
            layouts[buffers[name]] = found[0]
            values |= found[1]
        elif name in buffers:
            plan.copied[index] = uses[name].shape
    if plan.copied:
        return plan
    layouts |= {name: Borrowed(()) for name in NUMBERS if name in buffers and name not in names}
    function = _function(boundary.graph, tuple(layouts.items()), backend, next(iter(uses.values())).dtype)
    places = [buffers.get(name) for name in (*names, *NUMBERS)]
    return plan._replace(code=function.at(values), order=list(map(places.index, function.borrowed)))


def _reach(facts: Facts) -> tuple[int, int]:
    low, high = (
        View(facts.shape, facts.strides).reach() if facts.strides is not None and 0 not in facts.shape else (0, 0)
    )
    return DTYPES[facts.dtype].nbytes(low), DTYPES[facts.dtype].nbytes(high)


@functools.lru_cache(1024)
def _function(graph: Graph, layouts: tuple[tuple[str, Borrowed], ...], backend: Backend, dtype: DType) -> Function:
    borrowed = {name: graph.buffers[name]._replace(borrowed=layout) for name, layout in layouts}
    return Function(Graph(graph.buffers | borrowed, graph.nodes), backend, dtype)
