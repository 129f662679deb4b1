"""Where a checkpoint keeps each weight."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Extent, Sizes, concrete
from castiron.ir.dtypes import Array
from castiron.models.buffers import HEAD_DIM, HEADS, HIDDEN, KV_HEADS

Part = tuple[Extent, ...]  # Of a tensor that holds several weights: one's first output and its end, then all outputs.


def _side_by_side(**widths: Extent) -> dict[str, Part]:
    ends = [sum(list(widths.values())[:count]) for count in range(len(widths) + 1)]
    return {name: (ends[index], ends[index + 1], ends[-1]) for index, name in enumerate(widths)}


QKV = _side_by_side(q=HEADS * HEAD_DIM, k=KV_HEADS * HEAD_DIM, v=KV_HEADS * HEAD_DIM)
GATE_AND_UP = _side_by_side(gate=HIDDEN, up=HIDDEN)


class Source(NamedTuple):
    name: str  # Without the family's prefix. `{}` stands for the layer.
    transposed: bool = False
    part: Part = ()
    prefixed: bool = True
    paired: int = 0  # The size of heads whose two halves are stored interleaved.
    added: float = 0.0  # To each value, before it was stored.

    def tensor_shape(self, weight: BufferSpec) -> tuple[int, ...]:
        return concrete(((self.part or weight.shape[:1])[-1], *weight.shape[1:]), {})[:: -1 if self.transposed else 1]

    def select(self, tensor: Array) -> Array:
        """The weight's outputs, as a view of its tensor."""
        return (tensor.T if self.transposed else tensor)[slice(*self.part[:2] or [None])]

    def stored_rows(self, rows: slice) -> slice | Array:
        """Where in `select` some of the weight's rows lie."""
        if not self.paired:
            return rows
        heads, within = np.divmod(np.arange(rows.start or 0, rows.stop), self.paired)
        sides, pairs = np.divmod(within, self.paired // 2)
        places: Array = heads * self.paired + 2 * pairs + sides
        return places


class Naming(NamedTuple):
    prefix: str  # A checkpoint that was saved without its head lacks this.
    sources: Mapping[str, Source]
    leftovers: str = "(?!)"  # A pattern for what some checkpoints store beside their weights.
    wrapper: str = "(?!)"  # A pattern for what comes before the names, within a larger model.

    def tensor(self, weight: BufferSpec) -> str:
        """The name that transformers or PEFT would save a weight under."""
        source = self.sources[weight.short_name]
        return self.prefix * source.prefixed + source.name.format(weight.layer)

    def sized(self, sizes: Sizes) -> "Naming":
        sources = {name: each._replace(part=concrete(each.part, sizes)) for name, each in self.sources.items()}
        return self._replace(sources=sources)
