"""What each family's file provides."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from castiron.ir.buffers import BufferSpec
from castiron.ir.graph import Graph
from castiron.models import blocks
from castiron.models.buffers import DECODER
from castiron.models.config import Config
from castiron.models.options import Options
from castiron.models.tracer import Tracer


class Source(NamedTuple):
    """Where a checkpoint keeps a weight."""

    name: str  # Without the family's prefix. `{}` stands for the layer.
    transposed: bool = False
    part: int = 0  # The tensor may hold several weights of one size, side by side along their outputs.
    parts: int = 1


@dataclass(frozen=True)
class Family:
    read_config: Callable[[Options], Config]
    prefix: str  # Of the tensors' names, unless the checkpoint was saved without its head.
    sources: Mapping[str, Source]
    leftovers: str  # A pattern for the constants that some checkpoints store beside their weights.
    layer: Callable[[Tracer, BufferSpec], BufferSpec] = blocks.pre_norm_layer
    specs: tuple[BufferSpec, ...] = DECODER

    def trace(self, config: Config, buffers: Iterable[BufferSpec]) -> Graph:
        """The forward graph over `buffers`, which are `specs` made concrete."""
        net = Tracer(Graph(), config)
        net.graph.declare(buffers)
        x = blocks.embed(net)
        for layer in map(net.at_layer, range(config.layers)):
            layer.alias("input", x)
            x = self.layer(layer, x)
            layer.alias("output", x)
        blocks.predict(net, x)
        return net.graph
