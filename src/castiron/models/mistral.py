"""Mistral: Llama with a sliding window. GGUF takes it for Llama."""

from dataclasses import replace

from castiron.models import llama
from castiron.models.config import Config
from castiron.models.family import Family
from castiron.models.options import Options
from castiron.models.windows import read_windows


def read_config(options: Options) -> Config:
    options = options.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    config = llama.read_shared(options)
    return replace(config, windows=read_windows(options, config, range(config.layers)))


FAMILY = Family(read_config, llama.NAMING, llama.ARCHITECTURE)
