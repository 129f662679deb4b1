"""A folder's tokenizer in the terms of GGUF, if it can be put in them."""

import json
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import tokenizers

from castiron.errors import CastironError
from castiron.text.files import read_tokenizer_files
from castiron.text.gguf_keys import PREFIX, TEMPLATE_KEY, Kind, padding_token
from castiron.text.gguf_models import SPACE
from castiron.text.gguf_reading import NAMED_KEYS
from castiron.text.splitting import SPLITTINGS

Json = dict[str, Any]

_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))


def describe_tokenizer(folder: Path) -> Json:
    """The metadata that a GGUF file with this tokenizer would have."""
    files = read_tokenizer_files(folder)
    backend, layout = files.backend, json.loads(files.backend.to_str())
    model = layout["model"]
    if model["type"] != "BPE":
        _refuse(folder, f"{model['type']} model")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            _refuse(folder, option)

    spellings = {token_id: token for token, token_id in backend.get_vocab().items()}
    tokens = [spellings.get(each, padding_token(each)) for each in range(max(spellings, default=0) + 1)]
    kinds = np.full(len(tokens), Kind.UNUSED, np.int32)
    kinds[list(spellings)] = Kind.NORMAL
    for token in layout["added_tokens"]:
        kinds[token["id"]] = Kind.CONTROL if token["special"] else Kind.USER_DEFINED
    keys: Json = {"tokens": tokens, "token_type": kinds}
    if model["byte_fallback"]:
        keys |= _sentence_piece(folder, layout, tokens, kinds)
        keys["add_space_prefix"] = _adds_space(folder, layout, bool(files.chat_template))
    else:
        keys |= _byte_level(folder, layout, backend)
    named = files.named_tokens
    keys |= {key: backend.token_to_id(named[name]) for name, key in NAMED_KEYS.items() if name in named}
    for role, ids in zip(("bos", "eos"), files.added_ids(), strict=True):
        keys[f"add_{role}_token"] = bool(ids)
        if ids and ids != [keys.setdefault(f"{role}_token_id", ids[0])]:
            _refuse(folder, "post-processor, which adds tokens other than BOS and EOS")

    metadata = {PREFIX + name: value for name, value in keys.items()}
    if any(token["rstrip"] for token in layout["added_tokens"]):
        metadata["general.architecture"] = "phi3"  # GGUF's only way to say so, which `strips_spaces` checks further.
    return metadata | ({TEMPLATE_KEY: files.chat_template} if files.chat_template else {})


def _refuse(folder: Path, part: str) -> NoReturn:
    raise CastironError(f"GGUF cannot express the tokenizer of {folder}, for its {part}.")


def _steps(part: Json | None) -> list[Json]:
    """A normalizer or a pre-tokenizer, with its sequences flattened."""
    if part and part["type"] == "Sequence":
        members = part["normalizers" if "normalizers" in part else "pretokenizers"]
        return [step for each in members for step in _steps(each)]
    return [part] if part else []


def _byte_level(folder: Path, layout: Json, backend: tokenizers.Tokenizer) -> Json:
    normalizers = {step["type"] for step in _steps(layout["normalizer"])}
    if others := normalizers - {"NFC"}:
        _refuse(folder, f"{min(others)} normalizer")
    model, steps = layout["model"], _steps(layout["pre_tokenizer"])
    rules: tuple[str | None, bool] | None = None
    match steps:
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            rules = None, False
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ]:
            rules = None, True
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if behavior == "Isolated" or (behavior == "Removed" and invert):  # The same, as every character matches.
            rules = pattern, False
    names = [name for name, each in SPLITTINGS.items() if (each.pattern, each.single_digits) == rules]
    if not names:
        _refuse(folder, f"pre-tokenizer ({', '.join(step['type'] for step in steps) or 'none'})")
    exact = [name for name in names if SPLITTINGS[name].ignore_merges == model["ignore_merges"]]
    if not exact and not _merges_make_every_word(layout, backend):
        _refuse(folder, "ignore_merges setting")
    if not model["merges"]:
        _refuse(folder, "empty list of merges")
    name = (exact or names)[0]
    keys = {"model": "gpt2", "pre": name, "merges": list(map(" ".join, model["merges"]))}
    return keys | ({} if bool(normalizers) == SPLITTINGS[name].nfc else {"normalizer.nfc": bool(normalizers)})


def _merges_make_every_word(layout: Json, backend: tokenizers.Tokenizer) -> bool:
    """If so, ignore_merges changes nothing."""
    model = backend.model
    model.ignore_merges = False
    words = layout["model"]["vocab"].keys() - {token["content"] for token in layout["added_tokens"]}
    return all(len(model.tokenize(word)) == 1 for word in words)


def _sentence_piece(folder: Path, layout: Json, tokens: list[str], kinds: np.ndarray) -> Json:
    """Also sets the `kinds` that only SentencePiece has."""
    model = layout["model"]
    if model["ignore_merges"]:
        _refuse(folder, "ignore_merges setting")
    if not _BYTES.issubset(tokens):
        _refuse(folder, "byte fallback, which lacks some bytes")
    ranks: dict[str, int] = {}
    for left, right in model["merges"]:
        ranks.setdefault(left + right, len(ranks))
    for token_id, token in enumerate(tokens):
        if token in _BYTES:
            kinds[token_id] = Kind.BYTE
        elif token == model["unk_token"]:
            kinds[token_id] = Kind.UNKNOWN
        elif SPACE in token and token in ranks and kinds[token_id] == Kind.USER_DEFINED:
            kinds[token_id] = Kind.NORMAL  # Gemma's runs of spaces, which llama.cpp would print as they are spelled.
    scores = np.array([-ranks.get(token, len(ranks)) for token in tokens], np.float32)
    keys = {"model": "llama", "pre": "default", "scores": scores}
    return keys | ({"unknown_token_id": tokens.index(model["unk_token"])} if model["unk_token"] in tokens else {})


def _adds_space(folder: Path, layout: Json, chats: bool) -> bool:
    adds = replaces = False
    for step in _steps(layout["normalizer"]) + _steps(layout["pre_tokenizer"]):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                adds = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                replaces = True
            case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
                # GGUF's space also follows every special token. A chat starts with one, so there "first" adds none.
                adds, replaces = adds or scheme == "always" or (scheme == "first" and not chats), True
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if replaces:
                pass  # Gemma's, which finds no space left.
            case _:
                _refuse(folder, f"{step['type']} step")
    if not replaces:
        _refuse(folder, f"spaces, which it does not spell as {SPACE}")
    return adds
