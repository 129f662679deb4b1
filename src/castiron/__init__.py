"""Castiron, a transformer compiler: one memory plan, fused kernels, installed with pip alone."""

from castiron.errors import CastironError
from castiron.generate.completion import Completion
from castiron.generate.model import Model, load, load_tokenizer

__all__ = ["CastironError", "Completion", "Model", "load", "load_tokenizer"]
