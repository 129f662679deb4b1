"""A model as an object file, a header and its packed weights, for C programs."""

from castiron.export.c.folder import export_c

__all__ = ["export_c"]
