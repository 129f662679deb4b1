"""A folder's tokenizer files, combined as transformers combines them."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from castiron.checkpoints import read_json
from castiron.errors import CastironError

# Not a setting of transformers. It keeps a GGUF file's end tokens in folders that have no generation config.
END_IDS_SETTING = "end_token_ids"


@dataclass(frozen=True)
class TokenizerFiles:
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]  # Such as "eos_token": "</s>".
    chat_template: str | None
    end_ids: frozenset[int]  # Those that end a turn, beside EOS.

    def added_ids(self) -> tuple[list[int], list[int]]:
        """What encoding puts before a text and after it."""
        encoding = self.backend.encode("a")
        own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise CastironError(f"{path} is missing. Write it with AutoTokenizer's save_pretrained in transformers.")
    with _blaming(path):
        backend = tokenizers.Tokenizer.from_file(str(path))
    backend.no_truncation()
    backend.no_padding()

    config = _read_settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # The older layout.
        config |= _read_settings(folder / "special_tokens_map.json")
    with _blaming(folder / "tokenizer_config.json"):
        named_tokens = _named_tokens(config)
        _follow_llama_spacing(backend, config)
        _add_configured_tokens(backend, config, named_tokens)
        chat_template = _chat_template(folder, config)
        end_ids = frozenset(map(operator.index, config.get(END_IDS_SETTING, ())))
    return TokenizerFiles(backend, _implied_tokens(folder, backend, config) | named_tokens, chat_template, end_ids)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except CastironError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise CastironError(f"Cannot use {path} ({error}). Mend it or download it again.") from error


def _read_settings(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _spelling(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = config | extra if isinstance(extra, dict) else config
    return {
        name: _spelling(token)
        for name, token in entries.items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }


def _implied_tokens(folder: Path, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> dict[str, str]:
    """GPT-2 and its kin leave BOS and EOS to defaults in transformers' code. The model's config has the same ids."""
    unnamed = [name for name in ("bos_token", "eos_token") if name not in config]
    model = _read_settings(folder / "config.json") if unnamed else {}
    return {
        name: token.content
        for token_id, token in backend.get_added_tokens_decoder().items()
        for name in unnamed
        if model.get(f"{name}_id") == token_id
    }


def _follow_llama_spacing(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Older Llama files put a space after every special token. In transformers the config overrules them."""
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and getattr(backend.model, "byte_fallback", False):
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], named: dict[str, str]) -> None:
    """Add the tokens that the config declares and tokenizer.json lacks, or holds with other flags."""
    stored = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    declared = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0]))
    tokens = stored | {fields["content"]: AddedToken(**fields) for _, fields in declared}

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    for spelling in [*named.values(), *map(_spelling, extra if isinstance(extra, list) else ())]:
        tokens.setdefault(spelling, AddedToken(spelling, special=True))

    if changed := [token for spelling, token in tokens.items() if repr(token) != repr(stored.get(spelling))]:
        backend.add_tokens(changed)


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        with _blaming(path):
            return path.read_text(encoding="utf-8-sig")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str | None):
        raise ValueError("its chat_template must be a string")
    return template
