"""Answers in OpenAI's shapes, whole or as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from castiron.generate.completion import Reader
from castiron.server.bodies import ChatBody, TextBody
from castiron.server.worker import Piece
from castiron.text import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def event(data: object) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class _Token(NamedTuple):
    data: bytes
    logprob: float | None  # A prompt's first token has none.

    @property
    def text(self) -> str:
        try:
            return self.data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.data)

    @property
    def characters(self) -> int:
        """Those that start in it."""
        return sum(byte >> 6 != 2 for byte in self.data)


class Reply(ABC):
    prefix: str
    kinds: tuple[str, str]  # Of the whole, and of an event.

    def __init__(self, body: ChatBody | TextBody, readers: Sequence[Reader], tokenizer: Tokenizer, model: str) -> None:
        self._readers, self._tokenizer = readers, tokenizer
        self._prompts, self._usage_wanted = readers[:: body.n], body.stream_options.include_usage
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self, pieces: Iterable[Piece]) -> str:
        choices = [self._choice(piece, self._whole(piece)) for piece in sorted(pieces, key=lambda each: each.choice)]
        return json.dumps(self._head | {"object": self.kinds[0], "choices": choices, "usage": self._usage()})

    def events(self, pieces: Iterable[Piece]) -> str:
        return "".join(self._event([choice], None) for piece in pieces for choice in self._deltas(piece))

    def ending(self) -> str:
        return self._event([], self._usage()) * self._usage_wanted + "data: [DONE]\n\n"

    @abstractmethod
    def _whole(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _deltas(self, piece: Piece) -> Iterator[Json]: ...

    def _choice(self, piece: Piece, fields: Json) -> Json:
        return {"index": piece.choice, "logprobs": None, "finish_reason": piece.finish_reason} | fields

    def _event(self, choices: list[Json], usage: Json | None) -> str:
        extra = {"usage": usage} if self._usage_wanted else {}
        return event(self._head | {"object": self.kinds[1], "choices": choices} | extra)

    def _is_first(self, piece: Piece) -> bool:
        return piece.positions.start == self._readers[piece.choice].prompt_tokens

    def _scored(self, choice: int, position: int) -> list[_Token]:
        """The token at a position, then the likeliest ones there."""
        reader = self._readers[choice]
        request, scores = reader.request, reader.scores
        if position >= reader.prompt_tokens:
            logprob: float | None = request.logprobs[position - reader.prompt_tokens]
        else:
            logprob = scores.prompt_logprobs.get(position) if scores else None
        alternatives = scores.alternatives.get(position, {}) if scores else {}
        return [
            _Token(self._tokenizer.bytes_of(token), value and max(value, _LEAST_LOGPROB))
            for token, value in [(request.tokens[position], logprob), *alternatives.items()]
        ]

    def _usage(self) -> Json:
        prompt = sum(reader.prompt_tokens for reader in self._prompts)
        completion = sum(reader.request.read - reader.prompt_tokens for reader in self._readers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(reader.request.reused for reader in self._prompts)},
        }


class ChatReply(Reply):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatBody, readers: Sequence[Reader], tokenizer: Tokenizer, model: str) -> None:
        super().__init__(body, readers, tokenizer, model)
        self._scoring = body.logprobs

    def _whole(self, piece: Piece) -> Json:
        return {"message": {"role": "assistant", "content": piece.text, "refusal": None}} | self._logprobs(piece)

    def _deltas(self, piece: Piece) -> Iterator[Json]:
        going_on = piece._replace(finish_reason=None)
        if self._is_first(piece):
            yield self._choice(going_on, {"delta": {"role": "assistant", "content": ""}})
        if piece.text or self._scoring:
            yield self._choice(going_on, {"delta": {"content": piece.text}} | self._logprobs(piece))
        if piece.finish_reason:
            yield self._choice(piece, {"delta": {}})

    def _logprobs(self, piece: Piece) -> Json:
        def entry(token: _Token) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

        if not self._scoring:
            return {}
        scored = (self._scored(piece.choice, position) for position in piece.positions)
        content = [entry(own) | {"top_logprobs": list(map(entry, best))} for own, *best in scored]
        return {"logprobs": {"content": content, "refusal": None}}


class TextReply(Reply):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, body: TextBody, readers: Sequence[Reader], tokenizer: Tokenizer, model: str) -> None:
        super().__init__(body, readers, tokenizer, model)
        self._echo, self._scoring = body.echo, body.logprobs is not None
        texts = [each if isinstance(each, str) else tokenizer.decode(each) for each in body.prompt]
        self._texts = [text for text in texts for _ in range(body.n)]
        self._offsets = list(map(len, self._texts))  # Where each answer's next token starts, in characters.

    def _whole(self, piece: Piece) -> Json:
        echoing = self._echo and self._is_first(piece)
        fields = {"text": self._texts[piece.choice] * echoing + piece.text}
        return fields | {"logprobs": self._logprobs(piece, piece.positions.start * echoing) if self._scoring else None}

    def _deltas(self, piece: Piece) -> Iterator[Json]:
        fields = self._whole(piece)
        if fields["text"] or self._scoring or piece.finish_reason:
            yield self._choice(piece, fields)

    def _logprobs(self, piece: Piece, echoed: int) -> Json:
        scored = [self._scored(piece.choice, position) for position in (*range(echoed), *piece.positions)]
        own = [each[0] for each in scored]
        # The prompt is counted back from its end, since its text may lack a first token or space that was added.
        start = self._offsets[piece.choice] - sum(token.characters for token in own[:echoed])
        request = self._readers[piece.choice].request
        unshown = request.end_ids | self._tokenizer.special_ids
        shown = [True] * echoed + [request.tokens[position] not in unshown for position in piece.positions]
        widths = (token.characters * is_shown for token, is_shown in zip(own, shown, strict=True))
        *offsets, self._offsets[piece.choice] = accumulate(widths, initial=start)
        return {
            "tokens": [token.text for token in own],
            "token_logprobs": [token.logprob for token in own],
            "top_logprobs": [
                None if token.logprob is None else {each.text: each.logprob for each in (*best, token)}
                for token, *best in scored
            ],
            "text_offset": [max(offset, 0) for offset in offsets],
        }
