"""The structs of offsets, read off the buffer specs."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from castiron.export.c.layout import Layout
from castiron.ir.buffers import Role, full_name
from castiron.models.buffers import LAYER_NAMES
from castiron.passes.backward import gradient_name
from castiron.passes.plan import Placement

ABSENT = -1  # SIZE_MAX.


class Struct(NamedTuple):
    fields: dict[str, str]  # With a comment on each.
    values: list[list[int]]  # Of each instance.
    gradients: list[list[int]]


class Offsets:
    """A weight that both programs have is given as training holds it."""

    def __init__(self, layout: Layout) -> None:
        self._placements, self._offsets = dict(layout.generation.compiled.plan.buffers), dict(layout.generation.offsets)
        self._trained: Mapping[str, int] = {}
        if training := layout.training:
            self._trained = training.offsets
            for name, each in training.compiled.plan.buffers.items():
                if each.spec.role is Role.WEIGHT:
                    self._placements[name], self._offsets[name] = each, training.offsets[name]
        named = [each.spec for each in self._placements.values() if re.fullmatch(r"\w+", each.spec.short_name)]
        layers = (layout.training or layout.generation).compiled.plan.layers
        self.globals = self._struct((spec.name for spec in named if spec.layer is None), [None])
        own = [spec.short_name for spec in named if spec.layer is not None]
        self.layers = self._struct([*own, *sorted(LAYER_NAMES)], range(len(layers)))
        self.layers.fields.update(layer_start="where the layer's weights start", layer_end="and where they end")
        for values, gradients, layer in zip(self.layers.values, self.layers.gradients, layers, strict=True):
            values += layer.layer_start, layer.layer_end
            gradients += ABSENT, ABSENT

    def _struct(self, names: Iterable[str], layers: Iterable[int | None]) -> Struct:
        fields = list(dict.fromkeys(names))
        instances = [[full_name(name, layer) for name in fields] for layer in layers]
        found = [next(filter(None, map(self._placements.get, each)), None) for each in zip(*instances, strict=True)]
        return Struct(
            dict(zip(fields, map(_comment, found), strict=True)),
            [[self._offsets.get(name, ABSENT) for name in each] for each in instances],
            [[self._gradient(name) for name in each] for each in instances],
        )

    def _gradient(self, name: str) -> int:
        each = self._placements.get(name)
        is_weight = each and each.spec.role is Role.WEIGHT
        return self._trained.get(gradient_name(each.alias_of or name), ABSENT) if each and is_weight else ABSENT


def _comment(each: Placement | None) -> str:
    if not each:
        return "absent"
    form = f"{each.spec.role} {each.spec.dtype}{list(each.shape)}"
    if each.absorbed_by:
        return f"{form}, fused away"
    return f"{form}, {each.spec.layout or 'row-major'}" + f", shares {each.alias_of}" * bool(each.alias_of)
