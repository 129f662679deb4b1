"""Telling the special tokens that a template wrote from those that a message merely spells.

Each special token gets an alias that nobody can guess, and `swap` exchanges the two. Messages are swapped before they
are rendered, and the whole chat after. That leaves the template's tokens as aliases and the messages as they were
written, for a twin of the tokenizer to which only the aliases are special. Encoding the chat in pieces instead would
change the ids at every seam.
"""

import os
import re
from collections.abc import Sequence

import tokenizers
from tokenizers import AddedToken

Span = tuple[int, int]


class SpecialAliases:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._twin = tokenizers.Tokenizer(backend.model)  # Shares the vocabulary.
        self._twin.normalizer = backend.normalizer
        self._twin.pre_tokenizer = backend.pre_tokenizer
        self._swaps: dict[str, str] = {}
        self._special_ids: set[int] = set()

        secret = int.from_bytes(os.urandom(16))
        self.pattern = re.compile(rf"{secret}\d{{10}}")  # Matches any alias.
        stand_ins = {}
        for token_id, token in backend.get_added_tokens_decoder().items():
            stand_ins[token_id] = token
            if token.special:
                alias = f"{secret}{token_id:010}"  # Digits pass unchanged through filters such as upper and tojson.
                stand_ins[token_id] = AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                self._swaps |= {token.content: alias, alias: token.content}
                self._special_ids.add(token_id)
        self._twin.add_tokens(list(stand_ins.values()))
        self._real_ids = {self._twin.token_to_id(token.content): real for real, token in stand_ins.items()}

    def swap(self, text: str) -> str:
        present = sorted((spelling for spelling in self._swaps if spelling in text), key=len, reverse=True)
        if not present:
            return text
        return re.sub("|".join(map(re.escape, present)), lambda found: self._swaps[found[0]], text)

    def encode(self, text: str) -> list[int]:
        """The ids of a text in which aliases stand for special tokens and all else is plain."""
        return self._resolve(text, self._twin.encode(text))[0]

    def encode_batch(self, texts: Sequence[str]) -> list[tuple[list[int], list[Span]]]:
        """As `encode`, on all cores, and with the characters that each id came from."""
        return list(map(self._resolve, texts, self._twin.encode_batch(texts)))

    def _resolve(self, text: str, encoding: tokenizers.Encoding) -> tuple[list[int], list[Span]]:
        model = self._twin.model
        ids, spans = [], []
        for token_id, piece, (start, end) in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            if token_id in self._real_ids:
                ids.append(self._real_ids[token_id])
                spans.append((start, start + 1))  # It may have swallowed whitespace that belongs to what follows.
            elif token_id in self._special_ids and (piece != self._unknown or piece in text[start:end]):
                # Some vocabularies can reach a special token by merging plain text, so spell it out.
                ids += [token.id for character in piece for token in model.tokenize(character)]
                spans += [(start, end)] * (len(ids) - len(spans))
            else:
                ids.append(token_id)
                spans.append((start, end))
        return ids, spans

    @property
    def _unknown(self) -> str | None:
        """The one special token that plain text may rightly become."""
        return getattr(self._twin.model, "unk_token", None)
