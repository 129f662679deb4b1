"""An OpenAI-compatible HTTP server over one model. It needs the serve extra."""

from castiron.server.access import Access
from castiron.server.process import serve

__all__ = ["Access", "serve"]
