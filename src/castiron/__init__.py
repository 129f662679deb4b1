"""Castiron, a transformer compiler: one memory plan, fused kernels, installed with pip alone."""

import importlib
from typing import TYPE_CHECKING

from castiron.errors import CastironError
from castiron.generate.completion import Completion
from castiron.generate.model import Model, load, load_tokenizer

if TYPE_CHECKING:
    from castiron import ops
    from castiron.export import export_c, export_gguf
    from castiron.ops import manual_seed
    from castiron.report.graph_json import load_graph, save_graph
    from castiron.train import Schedule, Trainer

__all__ = [
    "CastironError",
    "Completion",
    "Model",
    "Schedule",
    "Trainer",
    "export_c",
    "export_gguf",
    "load",
    "load_graph",
    "load_tokenizer",
    "manual_seed",
    "ops",
    "save_graph",
]

_HOMES = {
    "ops": ("manual_seed",),
    "export": ("export_c", "export_gguf"),
    "report.graph_json": ("load_graph", "save_graph"),
    "train": ("Schedule", "Trainer"),
}


def __getattr__(name: str) -> object:
    """Training, export and the operations are imported on first use, so that generation starts sooner."""
    if name == "ops":
        return importlib.import_module("castiron.ops")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"castiron.{module}"), name)
    raise AttributeError(f"module 'castiron' has no attribute {name!r}")
