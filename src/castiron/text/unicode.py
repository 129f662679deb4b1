"""The check that a value is text which a tokenizer can take."""

from castiron.errors import CastironError


def require_text(value: object, subject: str) -> str:
    if not isinstance(value, str):
        raise CastironError(f"{subject} must be a string, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise CastironError(
            f"{subject} has a lone surrogate, {value[error.start]!r}, at position {error.start}. "
            "Remove it, or check that the input is UTF-8."
        ) from error
    return value
