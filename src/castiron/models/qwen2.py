"""Qwen2 and 2.5: Llama with biases on queries, keys and values, and on request a window in the later layers."""

from dataclasses import replace

from castiron.models import llama
from castiron.models.config import Config
from castiron.models.family import Architecture, Family
from castiron.models.options import Options
from castiron.models.windows import read_windows


def read_shared(options: Options) -> Config:
    options = options.with_defaults(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    config = llama.read_shared(options)
    first = 0 if options.values.get("max_window_layers") == 0 else options.size("max_window_layers", 28)
    enabled = options.flag("use_sliding_window", False)
    return replace(config, windows=read_windows(options, config, range(first, config.layers), enabled))


def read_config(options: Options) -> Config:
    return replace(read_shared(options), attention_bias=True)


FAMILY = Family(read_config, llama.NAMING, Architecture("qwen2", has_head_size=False))
