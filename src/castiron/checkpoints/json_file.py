"""JSON files, read with errors that name them."""

import json
from pathlib import Path
from typing import Any

from castiron.errors import CastironError


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise CastironError(f"Cannot read {path}: {error.strerror}. Check the model's folder.") from error
    except ValueError as error:
        raise CastironError(f"{path} is not valid JSON ({error}). Mend it or download it again.") from error
    except RecursionError as error:
        raise CastironError(f"{path} is nested too deeply. Mend it or download it again.") from error
    if not isinstance(value, dict):
        raise CastironError(f"{path} must hold a JSON object. Mend it or download it again.")
    return value
