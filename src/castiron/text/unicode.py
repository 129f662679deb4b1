"""Characters and bytes, as tokenizers take and spell them."""

from castiron.errors import CastironError

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # What a decoder makes of part of a character.

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others, in order, from U+0100 up.
_UNSEEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]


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


def byte_level_bytes(piece: str) -> bytes:
    return piece.translate(dict(enumerate(_UNSEEN_BYTES, 0x100))).encode("latin-1", "replace")


def is_fallback_byte(piece: str) -> bool:
    """SentencePiece's <0xE2> and the like. One bad byte spoils a run of them, so no run is final until it ends."""
    return len(piece) == 6 and piece.startswith("<0x")
