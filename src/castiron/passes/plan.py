"""Gives every buffer its place in the arena."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dims import Sizes, concrete, round_up
from castiron.ir.schedule import Schedule
from castiron.passes.offsets import Block, largest_live_set, pack

ALIGNMENT = 64
_REGIONS = {
    Role.WEIGHT: "weights",
    Role.GRAD: "gradients",
    Role.STATE: "state",
    Role.INPUT: "inputs",
    Role.OUTPUT: "outputs",
}


class Placement(NamedTuple):
    """A buffer in the plan, at its largest. Uses are kernel indices, inclusive."""

    spec: BufferSpec
    shape: tuple[int, ...]
    offset: int | None  # None if the buffer takes no bytes.
    bytes: int
    first_use: int | None
    last_use: int | None
    absorbed_by: str | None  # The kernel within which it lives, if fusion removed it.

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def alias_of(self) -> str | None:
        return self.spec.alias_of


class Layer:
    """One layer's buffers as attributes. Those that this model lacks are None."""

    def __init__(self, buffers: dict[str, Placement], known_names: Collection[str]) -> None:
        self.buffers = buffers
        vars(self).update(dict.fromkeys(known_names), **buffers)
        spans = [
            (each.offset, each.offset + each.bytes)
            for each in buffers.values()
            if each.spec.role is Role.WEIGHT and each.offset is not None and each.alias_of is None
        ]
        self.layer_start, self.layer_end = min(spans)[0], max(spans)[1]


@dataclass
class Plan:
    buffers: dict[str, Placement]
    regions: dict[str, range]  # In the arena's order.
    largest_live_set: int  # The floor for the transient region.
    kernels: list[str]
    layer_names: Collection[str] = ()

    @property
    def total_bytes(self) -> int:
        return self.regions["transient"].stop

    @cached_property
    def layers(self) -> list[Layer]:
        found: dict[int, dict[str, Placement]] = {}
        for each in self.buffers.values():
            if each.spec.layer is not None:
                found.setdefault(each.spec.layer, {})[each.spec.short_name] = each
        return [Layer(found[index], self.layer_names) for index in sorted(found)]

    def __repr__(self) -> str:
        return f"Plan({self.total_bytes:,} bytes, {len(self.buffers)} buffers, {len(self.kernels)} kernels)"


def plan(
    schedule: Schedule, bounds: Sizes, gap: int = 0, layer_names: Collection[str] = (), lent: Collection[str] = ()
) -> Plan:
    """Persistent buffers come first, by role and in order of use. `gap` bytes stay free after every buffer.

    Weights that are `lent` lie in another program's plan, and get no place in this one.
    """
    graph = schedule.graph
    uses: dict[str, tuple[int, int]] = {}
    absorbers: dict[str, int] = {}
    for index, kernel in enumerate(schedule.kernels):
        absorbers.update(dict.fromkeys(kernel.absorbed, index))
        for name in map(graph.owner, kernel.operands):
            uses[name] = uses.get(name, (index,))[0], index
    unused = [spec for spec in graph.buffers.values() if spec.name not in uses and spec.alias_of is None]
    owners = [graph.buffers[name] for name in uses] + [spec for spec in unused if not spec.role.transient]
    owners = [spec for spec in owners if spec.borrowed is None and spec.name not in lent]
    sizes = {spec.name: spec.nbytes(bounds) for spec in owners}
    footprints = {name: round_up(size + gap, ALIGNMENT) for name, size in sizes.items()}

    offsets: dict[str, int] = {}
    regions: dict[str, range] = {}
    end = 0
    for role, region in _REGIONS.items():
        start = end
        for spec in _layers_together([spec for spec in owners if spec.role is role]):
            offsets[spec.name], end = end, end + footprints[spec.name]
        regions[region] = range(start, end)
    transient = [spec.name for spec in owners if spec.role.transient]
    blocks = [Block(footprints[name], *uses[name]) for name in transient]
    offsets.update({name: end + offset for name, offset in zip(transient, pack(blocks), strict=True)})
    regions["transient"] = range(end, max((offsets[name] + footprints[name] for name in transient), default=end))

    def place(spec: BufferSpec) -> Placement:
        owner, shape = graph.owner(spec.name), concrete(spec.shape, bounds)
        if (index := absorbers.get(owner)) is not None:
            return Placement(spec, shape, None, 0, index, index, schedule.kernels[index].name)
        first, last = uses.get(owner, (None, None))
        return Placement(spec, shape, offsets.get(owner), sizes.get(owner, 0), first, last, None)

    placements = {name: place(spec) for name, spec in graph.buffers.items()}
    return Plan(placements, regions, largest_live_set(blocks), [each.name for each in schedule.kernels], layer_names)


def _layers_together(specs: list[BufferSpec]) -> list[BufferSpec]:
    """Keep the order, but bring each layer's buffers up to its first."""
    runs: dict[object, list[BufferSpec]] = {}
    for spec in specs:
        runs.setdefault(spec.name if spec.layer is None else spec.layer, []).append(spec)
    return [spec for run in runs.values() for spec in run]
