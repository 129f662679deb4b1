"""Matches a schedule's kernels with skeletons, and chooses layouts and scratch buffers."""

from typing import NamedTuple

from castiron.backends.gpu.blocks import row_multiple
from castiron.backends.gpu.frame import Frame
from castiron.backends.gpu.kernels import skeleton_for
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.target import Target
from castiron.backends.signature import Signature, dims_of
from castiron.ir.buffers import BufferSpec, Panels
from castiron.ir.dims import Dim, Sizes, fixed, round_up, substitute
from castiron.ir.graph import Graph
from castiron.ir.schedule import Schedule
from castiron.primitives import CrossEntropyGradient, Matmul

_ROW_ALIGNMENT = 64  # Values.


class Lowered(NamedTuple):
    """A kernel's skeleton, which all layers share, and what the skeleton's names stand for here."""

    skeleton: Skeleton
    buffers: dict[str, str]
    dims: dict[Dim, Dim]
    rows: list[Dim]  # The sizes that count the rows of the activations that it writes.
    site: int


def lower_kernels(target: Target, schedule: Schedule, bounds: Sizes) -> list[Lowered]:
    graph, skeletons, lowered = schedule.graph, dict[object, Skeleton](), []
    changed = {graph.owner(name) for node in graph.nodes for name in node.outputs}
    for kernel in schedule.kernels:
        signature, arguments = Signature.of(kernel._replace(scratch=()), graph.buffers)
        buffers = dict(zip(signature.kernel.operands, kernel.operands, strict=False))
        named = (each for each in arguments if isinstance(each, Dim))
        dims = dict(zip(dims_of(form for _, form in signature.forms), named, strict=True))
        limits = {**bounds, **{local: bounds[dim] for local, dim in dims.items()}}
        steady = frozenset(local for local, name in buffers.items() if graph.owner(name) not in changed)
        if (key := (signature, steady, *limits.values())) not in skeletons:
            skeletons[key] = skeleton_for(Frame(target, signature, limits, steady))
        frame = skeletons[key].frame
        buffers.update(zip(frame.scratch, kernel.scratch, strict=False))
        rows = [graph.buffers[name].shape[0] for name in kernel.writes if graph.buffers[name].role.transient]
        site = next((node.op.site for node in kernel.nodes if node.op.site is not None), 0)
        lowered.append(Lowered(skeletons[key], buffers, dims, [each for each in rows if isinstance(each, Dim)], site))
    return lowered


def lower(target: Target, schedule: Schedule, bounds: Sizes) -> Schedule:
    graph, kernels = Graph(_laid_out(schedule, bounds), schedule.graph.nodes), []
    for kernel, lowered in zip(
        schedule.kernels, lower_kernels(target, Schedule(graph, schedule.kernels), bounds), strict=True
    ):
        frame, scratch = lowered.skeleton.frame, []
        for name, role in frame.scratch.items():
            owner = graph.buffers[lowered.buffers[frame.companions[name]] if name in frame.companions else kernel.name]
            shape = tuple(substitute(each, lowered.dims) for each in frame.forms[name].shape)
            scratch.append(BufferSpec(f"{owner.name}_{name}", role, shape, frame.forms[name].dtype, owner.scope))
        graph.buffers.update({spec.name: spec for spec in scratch})
        kernels.append(kernel._replace(scratch=tuple(spec.name for spec in scratch)))
    return Schedule(graph, kernels)


def _laid_out(schedule: Schedule, bounds: Sizes) -> dict[str, BufferSpec]:
    specs = dict(schedule.graph.buffers)
    for name, spec in specs.items():
        if spec.dtype.block > 1:
            specs[name] = spec._replace(layout=Panels(1, round_up(fixed(spec.shape[1]), row_multiple(spec.dtype))))
    for last in (kernel.nodes[-1] for kernel in schedule.kernels):
        spec, source, errors = specs[last.outputs[0]], specs[last.inputs[0]], isinstance(last.op, CrossEntropyGradient)
        if not spec.role.transient or not (errors or (isinstance(last.op, Matmul) and last.op.precise)):
            continue
        # A vocabulary can have any size, and rows that are not aligned must be read a value at a time.
        if (vocab := fixed(spec.shape[1])) % 8 and vocab > _ROW_ALIGNMENT:
            spec = specs[spec.name] = spec._replace(layout=Panels(1, _ROW_ALIGNMENT))
        if errors and source.role.transient and source.nbytes(bounds) == spec.nbytes(bounds):
            specs[spec.name] = spec._replace(alias_of=source.name)  # Nothing reads logits after their gradient.
    return specs
