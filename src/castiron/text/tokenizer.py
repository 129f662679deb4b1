"""A model's tokenizer."""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path

from castiron.errors import CastironError
from castiron.text.aliases import SpecialAliases
from castiron.text.chat import ChatEncoder, EncodedChat, Message, RenderedChat
from castiron.text.sources import read_tokenizer
from castiron.text.unicode import INCOMPLETE, byte_level_bytes, is_fallback_byte, require_text


class Tokenizer:
    """The tokenizer that a folder or a GGUF file describes. No call changes its settings, so threads may share it."""

    def __init__(self, path: Path, now: datetime | None = None) -> None:
        """`now` stops the clock for chat templates that write the date."""
        self._path, self._now = path, now
        self._files = read_tokenizer(path)
        self._backend = self._files.backend
        added = self._backend.get_added_tokens_decoder()

        self.size: int = self._find_size(max(added, default=-1))
        self.special_ids: frozenset[int] = frozenset(token_id for token_id, token in added.items() if token.special)
        self.eos_id: int | None = self._named_id("eos_token")
        self.end_ids: frozenset[int] = self._files.end_ids.union(() if self.eos_id is None else (self.eos_id,))
        self.bos_id: int | None = self._named_id("bos_token")
        self.has_chat_template: bool = bool(self._files.chat_template)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._backend.encode(require_text(text, "The text"), add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> list[int]:
        """The ids of a conversation. A message that spells a special token gets the ids of that text."""
        return self._chat.encode(messages, add_generation_prompt)

    def encode_batch(self, texts: Sequence[str], literal: bool = False) -> list[list[int]]:
        """The ids of many texts, on all cores, with no token added. If `literal`, special tokens stay text."""
        texts = [require_text(text, "The text") for text in texts]
        if literal:
            return [ids for ids, _ in self._aliases.encode_batch(texts)]
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def render_chat(self, messages: Sequence[Message], first_reply: int = 0) -> RenderedChat:
        """A finished conversation, checked and ready for `encode_rendered`.

        Its replies are the assistant's turns from message `first_reply` on, each with its end token and no header.
        """
        return self._chat.render(messages, first_reply)

    def encode_rendered(self, chats: Sequence[RenderedChat]) -> list[EncodedChat]:
        """The ids that `encode_chat` gives with no generation prompt, on all cores, and where the replies lie."""
        return self._chat.encode_rendered(chats)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """The text of some ids. An id that has no token, such as a spare embedding row, has no text."""
        try:
            return self._backend.decode(ids, skip_special_tokens)
        except (TypeError, OverflowError) as error:
            raise CastironError(f"Token ids must be a list of integers from 0 to {self.size - 1}.") from error

    def piece(self, token_id: int) -> str | None:
        """A token as the vocabulary spells it, if there is one with this id."""
        return self._backend.id_to_token(token_id) if 0 <= token_id < self.size else None

    def bytes_of(self, token_id: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        piece, before = self.piece(token_id) or "", self._plain_token
        text = self.decode([*before, token_id])[len(self.decode(before)) :]
        if INCOMPLETE not in text or INCOMPLETE in piece:
            return text.encode()
        return bytes.fromhex(piece[3:5]) if is_fallback_byte(piece) else byte_level_bytes(piece)

    @cached_property
    def _plain_token(self) -> list[int]:
        """Decoders drop the space before a text's first word, so a token is decoded after this one."""
        return self.encode("a", add_special_tokens=False)[-1:]

    @cached_property
    def added_ids(self) -> tuple[list[int], list[int]]:
        """What `encode` puts before a text and after it."""
        return self._files.added_ids()

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything that decides the ids of a text or a chat."""
        settings = self._backend.to_str(), sorted(self._files.named_tokens.items()), self._files.chat_template
        day = (self._now or datetime.now()).date() if "strftime_now" in (self._files.chat_template or "") else None
        return hashlib.sha256(repr((settings, day)).encode()).hexdigest()

    @cached_property
    def _aliases(self) -> SpecialAliases:
        return SpecialAliases(self._backend)

    @cached_property
    def _chat(self) -> ChatEncoder:
        if not self._files.chat_template:
            raise CastironError(
                "The model has no default chat template. Give a plain prompt, or use an instruction-tuned model."
            )
        return ChatEncoder(self._aliases, self._files.chat_template, self._files.named_tokens, self._now)

    def _named_id(self, name: str) -> int | None:
        spelling = self._files.named_tokens.get(name)
        return None if spelling is None else self._backend.token_to_id(spelling)

    def _find_size(self, last_added_id: int) -> int:
        size = max(self._backend.get_vocab_size(with_added_tokens=False), last_added_id + 1)
        if self._backend.id_to_token(size) is None and self._backend.id_to_token(max(size - 1, 0)) is not None:
            return size
        # The ids have gaps. Only then is it worth copying the vocabulary, which is slow.
        return max(self._backend.get_vocab().values(), default=-1) + 1
