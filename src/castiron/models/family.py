"""What each family's file provides."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from castiron.ir.buffers import BufferSpec
from castiron.ir.dtypes import F32, DType
from castiron.ir.graph import Graph
from castiron.models import blocks
from castiron.models.buffers import DECODER
from castiron.models.config import Config
from castiron.models.naming import Naming
from castiron.models.options import Options
from castiron.models.tracer import Tracer

Head = Callable[[Tracer, BufferSpec], None]  # Makes outputs of the last layer's result.


class Architecture(NamedTuple):
    """What GGUF calls a family, and how llama.cpp runs it.

    `settings` takes the usual settings of a config.json, the architecture's keys and the tensors' names. It gives the
    family's own settings.
    """

    name: str
    settings: Callable[[Mapping[str, Any], Options, Collection[str]], dict[str, Any]] = lambda *_: {}
    pairs_neighbours: bool = False  # In RoPE, so that the rows for queries and keys are interleaved.
    has_head_size: bool = True  # Or else its heads must fill the model's width.
    has_windows: bool = False
    has_rope_factors: bool = False  # A tensor may slow each frequency by itself.


@dataclass(frozen=True)
class Family:
    read_config: Callable[[Options], Config]
    naming: Naming
    architecture: Architecture
    supersedes_code: bool = False  # Its checkpoints name code of their own, from before transformers had the family.
    within: str = ""  # The name of its module, if it is the language model of a larger one.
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
