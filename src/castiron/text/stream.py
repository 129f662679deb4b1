"""Text from tokens as they arrive."""

from collections.abc import Sequence

from castiron.errors import CastironError
from castiron.text.tokenizer import Tokenizer
from castiron.text.unicode import INCOMPLETE, is_fallback_byte, require_text

_LONGEST_INCOMPLETE = 3  # In bytes of UTF-8, and so in tokens.


class TextStream:
    """Holds back whatever a later token could change: part of a character, or the start of a stop string.

    `context` is the prompt. Some decoders drop the space before a text's first word, so it matters what came before.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), context: Sequence[int] = ()) -> None:
        self.stopped = False
        self._stops = [require_text(text, "A stop string") for text in ([stop] if isinstance(stop, str) else stop)]
        if "" in self._stops:
            raise CastironError("A stop string is empty, and would match at once. Remove it.")
        self._longest_stop = max(map(len, self._stops), default=0)
        self._held = ""
        self._decoder = _Decoder(tokenizer, context)

    def push(self, token: int) -> str:
        """The text that this token makes safe to show."""
        if self.stopped:
            return ""
        text = self._cut_at_stop(self._held + self._decoder.push(token))
        safe = len(text) if self.stopped else self._start_of_possible_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text still held when no more tokens will come."""
        if self.stopped:
            return ""
        held, self._held = self._held, ""
        return self._cut_at_stop(held + self._decoder.flush())

    def _cut_at_stop(self, text: str) -> str:
        starts = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped = bool(starts)
        return text[: min(starts)] if starts else text

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(max(len(text) - self._longest_stop + 1, 0), len(text)):
            tail = text[start:]
            for stop in self._stops:
                if stop.startswith(tail):
                    return start
        return len(text)


class _Decoder:
    """Decodes a short window of recent tokens, and gives out the characters that are new and final."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        last_whole = next(filter(self._is_whole_text, reversed(context)), None)
        self._window = [] if last_whole is None else [last_whole]
        self._given = len(tokenizer.decode(self._window))

    def push(self, token: int) -> str:
        piece = self._shown_piece(token)
        if piece is None:
            return ""
        self._window.append(token)
        if is_fallback_byte(piece):
            return ""
        text = self._tokenizer.decode(self._window)
        pending = int(text.endswith(INCOMPLETE))
        fresh = text[self._given : len(text) - pending]
        self._window = self._window[-_LONGEST_INCOMPLETE:] if pending else [token]
        self._given = len(self._tokenizer.decode(self._window)) - pending
        return fresh

    def flush(self) -> str:
        text = self._tokenizer.decode(self._window)
        fresh, self._given = text[self._given :], len(text)
        return fresh

    def _shown_piece(self, token: int) -> str | None:
        return None if token in self._tokenizer.special_ids else self._tokenizer.piece(token)

    def _is_whole_text(self, token: int) -> bool:
        piece = self._shown_piece(token)
        return piece is not None and not is_fallback_byte(piece) and INCOMPLETE not in self._tokenizer.decode([token])
