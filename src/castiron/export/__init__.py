"""A model in another program's format."""

from castiron.export.gguf_model import export_gguf

__all__ = ["export_gguf"]
