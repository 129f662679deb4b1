"""A model for other programs."""

from castiron.export.c import export_c
from castiron.export.gguf_model import export_gguf

__all__ = ["export_c", "export_gguf"]
