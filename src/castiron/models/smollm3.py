"""SmolLM3: Llama in which some layers have no RoPE."""

from dataclasses import replace

from castiron.models import llama
from castiron.models.config import Config
from castiron.models.family import Architecture, Family
from castiron.models.options import Options
from castiron.models.windows import read_windows


def read_config(options: Options) -> Config:
    defaults = dict(num_key_value_heads=4, max_position_embeddings=32768, tie_word_embeddings=True, rope_theta=2e6)
    options = options.with_defaults(**defaults)
    config, interval = llama.with_biases(llama.read_shared(options), options), options.size("no_rope_layer_interval", 4)
    unrotated = list(range(interval - 1, config.layers, interval))
    if "no_rope_layers" in options:  # Despite its name, a 1 marks a layer that has RoPE.
        marks = options.listed("no_rope_layers", config.layers, (0, 1).__contains__, "ones and zeros")
        unrotated = [layer for layer, mark in enumerate(marks) if not mark]
    windows = read_windows(options, config, unrotated, options.flag("use_sliding_window", False))
    return replace(config, unrotated=unrotated, windows=windows)


FAMILY = Family(read_config, llama.NAMING, Architecture("smollm3", pairs_neighbours=True))
