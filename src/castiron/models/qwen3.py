"""Qwen3: Qwen2 with a norm on each head of the queries and keys, in place of their biases."""

from dataclasses import replace

from castiron.models import llama, qwen2
from castiron.models.config import Config
from castiron.models.family import Architecture, Family
from castiron.models.options import Options


def read_config(options: Options) -> Config:
    config = qwen2.read_shared(options.with_defaults(head_dim=128))
    return replace(llama.with_biases(config, options, mlp=False), head_norms=True)


FAMILY = Family(read_config, llama.NAMING, Architecture("qwen3"))
