"""From a data file to a dataset."""

import hashlib
import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from castiron.data.dataset import Dataset, DatasetWriter
from castiron.data.json_files import read_json, read_jsonl
from castiron.data.samples import TOO_LONG_CHOICES, Options, SampleMaker
from castiron.data.source import Source, reading
from castiron.data.store import cached
from castiron.data.tables import read_csv, read_parquet
from castiron.errors import CastironError, require_integer
from castiron.text import Tokenizer

FORMAT_VERSION = 1  # Raise it when the same file would give other samples, or their layout changes.
SMALLEST_CACHED = 2**20  # In bytes.

_RECORD_READERS = {".jsonl": read_jsonl, ".json": read_json, ".csv": read_csv, ".parquet": read_parquet}


def load_dataset(
    path: str | os.PathLike[str],
    tokenizer: Tokenizer,
    context: int,
    *,
    too_long: str = "error",
    end_id: int | None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Dataset:
    """The samples in a file, each of at most `context` tokens.

    `end_id` closes each document, and each completion that no chat template closes. `on_progress` hears how many bytes
    or records are done, and of how many. It is not called for a file that is already in the cache.
    """
    if too_long not in TOO_LONG_CHOICES:
        raise CastironError(f"too_long must be error, skip or cut, not {too_long!r:.40}.")
    end_id = None if end_id is None else require_integer("end_id", end_id, 0, 2**31 - 1)
    options = Options(require_integer("context", context, 2), too_long, end_id)
    source = _open(Path(path), on_progress or (lambda done, total: None))

    if source.size < SMALLEST_CACHED:
        _tokenise(source, tokenizer, options, memory := io.BytesIO())
        return Dataset(np.frombuffer(memory.getvalue(), np.uint8))

    content = _digest(source.path)
    recipe = FORMAT_VERSION, content, source.path.suffix.lower(), tokenizer.fingerprint, options
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()
    try:
        return cached(key, partial(_tokenise_unchanged, content, source, tokenizer, options))
    except OSError as error:
        raise CastironError(
            f"Cannot store the tokens of {source.path} ({error}). Set CASTIRON_CACHE to a folder with room."
        ) from error


def _open(path: Path, on_progress: Callable[[int, int], None]) -> Source:
    with reading(path):
        size = path.stat().st_size
    if not path.is_file() or path.suffix.lower() not in (".txt", *_RECORD_READERS):
        raise CastironError(
            f"{path} is not a .txt, .jsonl, .json, .csv or .parquet file. Give one file of these kinds."
        )
    return Source(path, size, on_progress)


def _digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _tokenise_unchanged(content: str, source: Source, tokenizer: Tokenizer, options: Options, file: IO[bytes]) -> None:
    _tokenise(source, tokenizer, options, file)
    if _digest(source.path) != content:  # The entry would lie under the key of other text.
        raise CastironError(f"{source.path} changed while it was being read. Try again when it is complete.")


def _tokenise(source: Source, tokenizer: Tokenizer, options: Options, file: IO[bytes]) -> None:
    out = DatasetWriter(file)
    maker = SampleMaker(tokenizer, options, out)
    if read := _RECORD_READERS.get(source.path.suffix.lower()):
        maker.add_records(read(source))
    else:
        maker.add_document(source.blocks())
    if not len(out):
        raise CastironError(f"{source.path} has no usable sample. {_why_empty(out, options)}")
    out.finish()


def _why_empty(out: DatasetWriter, options: Options) -> str:
    if out.skipped_too_long:
        return f"It has {out.skipped_too_long:,} with more than {options.context:,} tokens. Raise --context."
    if not out.nothing_to_predict:
        return "It holds no records. Add some, or check that this is the right file."
    longer = ", or raise --context" if options.too_long == "cut" else ""
    return f"Nothing in it can be predicted. Add text, completions or assistant turns{longer}."
