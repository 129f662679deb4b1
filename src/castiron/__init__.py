"""Castiron, a transformer compiler: one memory plan, fused kernels, installed with pip alone."""

import importlib
from typing import TYPE_CHECKING

from castiron.errors import CastironError
from castiron.generate.completion import Completion
from castiron.generate.model import Model, load, load_tokenizer

if TYPE_CHECKING:
    from castiron.train import Schedule, Trainer

__all__ = ["CastironError", "Completion", "Model", "Schedule", "Trainer", "load", "load_tokenizer"]


def __getattr__(name: str) -> object:
    """Training is imported on first use, so that generation starts sooner."""
    if name in __all__:
        return getattr(importlib.import_module("castiron.train"), name)
    raise AttributeError(f"module 'castiron' has no attribute {name!r}")
