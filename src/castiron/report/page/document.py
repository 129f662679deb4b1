"""Puts the page's assets and its data into one file."""

import base64
import hashlib
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment
from jinja2.utils import htmlsafe_json_dumps

from castiron.checkpoints.writing import replace_files
from castiron.errors import CastironError
from castiron.report.bench import Results
from castiron.report.page.data import page_data
from castiron.report.page.growth import Curve
from castiron.runtime.compile import Compiled

_SCRIPTS = ("elements", "table", "view", "band", "spec", "arena", "sections", "main")  # Each may use those before it.


def page_path(name: str) -> Path:
    """Refuses a place where no page can be written, so that the user hears of it before any long work."""
    try:
        path = Path(name).expanduser().resolve()
        if path.is_dir() or not path.parent.is_dir():
            raise CastironError(f"Cannot write {path}. Give a file's name, in a folder that exists.")
        if path.exists() and not (path.is_file() and path.suffix.lower() in (".html", ".htm")):
            raise CastironError(f"{path} exists and is not an .html file. Give another name.")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise CastironError(f"Cannot write {name}: {error.strerror}.") from error
    except RuntimeError as error:  # An unknown ~user, or a loop of links.
        raise CastironError(f"Cannot write {name}: {error}") from error
    return path


def write_page(
    path: Path,
    compiled: Compiled,
    title: str,
    summary: str = "",
    growth: Sequence[Curve] = (),
    profile: Results | None = None,
) -> None:
    """Every name reaches the page as JSON, which its scripts show only as text."""
    data = {"title": title, "summary": summary} | page_data(compiled, growth, profile)
    style, script = _asset("page.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    template = Environment(autoescape=True).from_string(_asset("page.html"))
    page = template.render(
        data=htmlsafe_json_dumps(data, separators=(",", ":")),
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )
    replace_files({path: [page.encode()]})


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """As a Content-Security-Policy names the inline code that it allows."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
