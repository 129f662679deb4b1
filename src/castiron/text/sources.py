"""A tokenizer's source, which is a folder or a GGUF file."""

import json
from pathlib import Path

from castiron.text.files import END_IDS_SETTING, TokenizerFiles, read_tokenizer_files
from castiron.text.gguf_reading import NAMED_KEYS, read_gguf_tokenizer, read_keys

TEXT_FILE_NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    *("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
)


def has_tokenizer(path: Path) -> bool:
    return read_keys(path).has_tokenizer if path.is_file() else (path / "tokenizer.json").exists()


def read_tokenizer(path: Path) -> TokenizerFiles:
    return read_gguf_tokenizer(path) if path.is_file() else read_tokenizer_files(path)


def text_files(path: Path) -> dict[str, bytes]:
    """The files that give another folder this tokenizer, here and in transformers."""
    if not path.is_file():
        return {name: (path / name).read_bytes() for name in TEXT_FILE_NAMES if (path / name).exists()}
    if not has_tokenizer(path):
        return {}
    files = read_gguf_tokenizer(path)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # The one class that takes tokenizer.json as it is.
        "clean_up_tokenization_spaces": False,
        END_IDS_SETTING: sorted(files.end_ids),
        **{name: files.named_tokens.get(name) for name in NAMED_KEYS},
    }
    texts = {
        "tokenizer.json": files.backend.to_str(),
        "tokenizer_config.json": json.dumps(config, indent=2, sort_keys=True),
        "chat_template.jinja": files.chat_template,
    }
    return {name: text.encode() for name, text in texts.items() if text}
