"""A compiled model as one HTML page that needs no network."""

from castiron.report.page.document import page_path, write_page

__all__ = ["page_path", "write_page"]
