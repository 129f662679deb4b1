"""What each family's file provides."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import concrete
from castiron.ir.dtypes import F32, Array, DType
from castiron.ir.graph import Graph
from castiron.models import blocks
from castiron.models.buffers import DECODER
from castiron.models.config import Config
from castiron.models.options import Options
from castiron.models.tracer import Tracer

Head = Callable[[Tracer, BufferSpec], None]  # Makes outputs of the last layer's result.


class Source(NamedTuple):
    """Where a checkpoint keeps a weight."""

    name: str  # Without the family's prefix. `{}` stands for the layer.
    transposed: bool = False
    part: int = 0  # The tensor may hold several weights of one size, side by side along their outputs.
    parts: int = 1
    prefixed: bool = True

    def tensor_shape(self, weight: BufferSpec) -> tuple[int, ...]:
        outputs, *inputs = concrete(weight.shape, {})
        return (outputs * self.parts, *inputs)[:: -1 if self.transposed else 1]

    def select(self, tensor: Array) -> Array:
        """The weight, as a view of its tensor."""
        return np.split(tensor.T if self.transposed else tensor, self.parts)[self.part]


class Naming(NamedTuple):
    """How a checkpoint names its tensors."""

    prefix: str  # A checkpoint that was saved without its head lacks this.
    sources: Mapping[str, Source]
    leftovers: str = "(?!)"  # A pattern for the constants that some checkpoints store beside their weights.

    def tensor(self, weight: BufferSpec) -> str:
        """The name that transformers or PEFT would save a weight under."""
        source = self.sources[weight.short_name]
        return self.prefix * source.prefixed + source.name.format(weight.layer)


@dataclass(frozen=True)
class Family:
    read_config: Callable[[Options], Config]
    naming: Naming
    layer: Callable[[Tracer, BufferSpec], BufferSpec] = blocks.pre_norm_layer
    specs: tuple[BufferSpec, ...] = DECODER

    def trace(self, config: Config, buffers: Iterable[BufferSpec], head: Head, attention_dtype: DType = F32) -> Graph:
        """The forward graph over `buffers`, which are `specs` made concrete."""
        net = Tracer(Graph(), config, attention_dtype=attention_dtype)
        net.graph.declare(buffers)
        x = blocks.embed(net)
        for layer in map(net.at_layer, range(config.layers)):
            layer.alias("input", x)
            x = self.layer(layer, x)
            layer.alias("output", x)
        head(net, x)
        return net.graph
