"""Castiron, a transformer compiler: one memory plan, fused kernels, installed with pip alone."""

import importlib
from typing import TYPE_CHECKING

from castiron.errors import CastironError
from castiron.generate.completion import Completion
from castiron.generate.model import Model, load, load_tokenizer

if TYPE_CHECKING:
    from castiron import ops
    from castiron.export import export_gguf
    from castiron.ops import manual_seed
    from castiron.train import Schedule, Trainer

__all__ = [
    "CastironError",
    "Completion",
    "Model",
    "Schedule",
    "Trainer",
    "export_gguf",
    "load",
    "load_tokenizer",
    "manual_seed",
    "ops",
]


def __getattr__(name: str) -> object:
    """Training, export and the operations are imported on first use, so that generation starts sooner."""
    if name == "ops":
        return importlib.import_module("castiron.ops")
    if name in __all__:
        package = {"manual_seed": "ops", "export_gguf": "export"}.get(name, "train")
        return getattr(importlib.import_module(f"castiron.{package}"), name)
    raise AttributeError(f"module 'castiron' has no attribute {name!r}")
