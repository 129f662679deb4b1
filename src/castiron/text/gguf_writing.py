"""Adding a tokenizer to a GGUF file."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from castiron.checkpoints.writing import add_gguf_key
from castiron.errors import CastironError
from castiron.text.gguf_describing import describe_tokenizer
from castiron.text.gguf_keys import END_KEYS, END_SPELLINGS, PREFIX, Kind, TokenizerKeys, names_phi_3, padding_token
from castiron.text.gguf_reading import NAMED_KEYS, read_keys, strips_spaces
from castiron.text.sources import has_tokenizer, text_files

if TYPE_CHECKING:
    import gguf


def write_vocabulary(writer: "gguf.GGUFWriter", path: Path, rows: int, end_ids: Sequence[int]) -> None:
    """Add the tokenizer of a folder or a GGUF file, padded to the embedding's `rows`.

    Call it after setting the model's name and `vocab_size`, which it amends where llama.cpp needs that.
    """
    written = writer.kv_data[0]
    if not has_tokenizer(path) and not text_files(path):
        writer.add_tokenizer_model("none")
        if f"{writer.arch}.vocab_size" not in written:
            writer.add_vocab_size(rows)
        return
    keys = read_keys(path) if path.is_file() else TokenizerKeys(path, describe_tokenizer(path))
    changed = _resized(keys, rows) | _end_keys(keys, [each for each in end_ids if 0 <= each < rows])
    for key, value in {**keys.metadata, **{PREFIX + name: value for name, value in changed.items()}}.items():
        if key.startswith("tokenizer."):
            add_gguf_key(writer, key, value)
    name = written["general.name"].value if "general.name" in written else ""
    if strips_spaces(keys) and not names_phi_3(name):  # The name is all that llama.cpp goes by.
        written.pop("general.name", None)
        writer.add_name(f"{name} (Phi-3)".lstrip())


def _resized(keys: TokenizerKeys, rows: int) -> dict[str, Any]:
    """Added tokens that have no row are left out, such as the image token of Gemma 3's text models."""
    tokens, kinds = keys.tokens, keys.kinds
    named = [keys.token_id(key) or 0 for key in (*NAMED_KEYS.values(), *END_KEYS)]
    if max(named) >= rows or np.isin(kinds[rows : keys.unpadded_size()], (Kind.NORMAL, Kind.BYTE)).any():
        raise CastironError(
            f"The tokenizer of {keys.path} has {len(tokens):,} tokens, and the model only {rows:,}. "
            "Use the model's own tokenizer."
        )
    spare = range(len(tokens), rows)
    resized = {
        "tokens": [*tokens[:rows], *map(padding_token, spare)],
        "token_type": np.pad(kinds[:rows].astype(np.int32), (0, len(spare)), constant_values=Kind.UNUSED),
    }
    if PREFIX + "scores" in keys.metadata:
        resized["scores"] = np.pad(keys.scores[:rows].astype(np.float32), (0, len(spare)), constant_values=-1e9)
    return resized


def _end_keys(keys: TokenizerKeys, end_ids: list[int]) -> dict[str, int]:
    """The free keys go to the end ids that llama.cpp would not know by their spelling."""
    taken = {key: keys.token_id(key) for key in END_KEYS if PREFIX + key in keys.metadata}
    left = [each for each in dict.fromkeys(end_ids) if each not in taken.values()]
    left.sort(key=lambda each: each < len(keys.tokens) and keys.tokens[each] in END_SPELLINGS)
    return dict(zip((key for key in END_KEYS if key not in taken), left, strict=False))
