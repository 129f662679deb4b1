"""The tokenizer's keys in a GGUF file, checked as they are read."""

from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from castiron.errors import CastironError

T = TypeVar("T")

PREFIX, TEMPLATE_KEY = "tokenizer.ggml.", "tokenizer.chat_template"
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")

# A file can name only three end tokens, so llama.cpp knows these by their spelling.
END_SPELLINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<EOT>", "<\uff5cend▁of▁sentence\uff5c>"),
)

# No key says that Phi-3's added tokens swallow the spaces after them. These are the ones that do not.
PHI_3_UNSTRIPPED = frozenset({"<unk>", "<s>", "<|endoftext|>"})


class Kind(IntEnum):
    """The values of `token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def names_phi_3(name: object) -> bool:
    return "phi3" in str(name).lower() or "phi-3" in str(name).lower()


def padding_token(token_id: int) -> str:
    return f"[PAD{token_id}]"


class TokenizerKeys:
    """Names are taken to be under `tokenizer.ggml`, unless they are given in full."""

    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self.path, self.metadata = path, metadata

    def refuse(self, name: str, fault: str, remedy: str = "Convert the model again, or use another copy") -> NoReturn:
        raise CastironError(f"In {self.path}, {_full(name)} {fault}. {remedy}.")

    def optional(self, name: str, kind: type[T], default: T) -> T:
        return self.required(name, kind) if _full(name) in self.metadata else default

    def required(self, name: str, kind: type[T]) -> T:
        if (value := self.metadata.get(_full(name))) is None:
            self.refuse(name, "is missing")
        if type(value) is not kind:
            wanted = {str: "a string", bool: "true or false", int: "an integer", list: "a list of strings"}
            self.refuse(name, f"must be {wanted.get(kind, 'a list of numbers')}")
        return value

    @property
    def has_tokenizer(self) -> bool:
        return self.optional("model", str, "none") not in ("none", "no_vocab")

    @property
    def tokens(self) -> list[str]:
        return self.required("tokens", list) or self.refuse("tokens", "is empty")

    @property
    def scores(self) -> np.ndarray:
        scores = self._per_token("scores").astype(np.float64)
        if np.isnan(scores).any():
            self.refuse("scores", "holds NaN")
        return scores

    @property
    def kinds(self) -> np.ndarray:
        if _full("token_type") not in self.metadata:
            return np.full(len(self.tokens), Kind.NORMAL)
        kinds = self._per_token("token_type")
        if kinds.dtype.kind not in "iu" or kinds.min() < 0 or kinds.max() > max(Kind):
            self.refuse("token_type", f"must hold integers from 0 to {max(Kind):d}")
        return kinds

    def token_id(self, name: str) -> int | None:
        count = len(self.tokens)
        if _full(name) not in self.metadata:
            defaults = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # SentencePiece's.
            return defaults.get(name) if self.required("model", str) == "llama" and count > 2 else None
        if not 0 <= (token_id := self.required(name, int)) < count:
            self.refuse(name, f"is {token_id}, but the ids run from 0 to {count - 1}")
        return token_id

    def unpadded_size(self) -> int:
        """Converters fill the vocabulary up to the embedding's rows. Older ones gave the fillers any type."""
        tokens, kinds = self.tokens, self.kinds
        size = len(tokens)
        while size and (kinds[size - 1] == Kind.UNUSED or tokens[size - 1] == padding_token(size - 1)):
            size -= 1
        return size

    def _per_token(self, name: str) -> np.ndarray:
        values: np.ndarray = self.required(name, np.ndarray)
        if len(values) != len(self.tokens):
            self.refuse(name, f"has {len(values):,} entries for {len(self.tokens):,} tokens")
        return values


def _full(name: str) -> str:
    return name if name.startswith("tokenizer.") else PREFIX + name
