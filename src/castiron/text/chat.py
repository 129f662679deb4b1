"""From a conversation to token ids."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from datetime import datetime
from operator import itemgetter
from typing import Any, NamedTuple

from castiron.errors import CastironError
from castiron.text.aliases import Span, SpecialAliases
from castiron.text.replies import ReplyFinder
from castiron.text.unicode import require_text

Message = Mapping[str, Any]


class RenderedChat(NamedTuple):
    text: str  # With aliases, so only the tokenizer that rendered it can encode it.
    replies: list[range]  # In characters.


class EncodedChat(NamedTuple):
    ids: list[int]
    replies: list[range]  # In tokens.


class ChatEncoder:
    def __init__(
        self, aliases: SpecialAliases, source: str, named_tokens: Mapping[str, str], now: datetime | None
    ) -> None:
        from castiron.text.template import ChatTemplate  # Plain prompts do not pay for importing jinja2.

        self._template = ChatTemplate(source, named_tokens, now)
        self._aliases = aliases
        self._replies = ReplyFinder(self._render, aliases.pattern)

    def encode(self, messages: Sequence[Message], add_generation_prompt: bool) -> list[int]:
        return self._aliases.encode(self._render(self._hidden(messages), add_generation_prompt))

    def render(self, messages: Sequence[Message], first_reply: int) -> RenderedChat:
        hidden = self._hidden(messages)
        text = self._render(hidden, False)
        return RenderedChat(text, self._replies.find(hidden, text, first_reply))

    def encode_rendered(self, chats: Sequence[RenderedChat]) -> list[EncodedChat]:
        encoded = self._aliases.encode_batch([chat.text for chat in chats])
        return [
            EncodedChat(ids, [_tokens_touching(reply, spans) for reply in chat.replies if reply])
            for chat, (ids, spans) in zip(chats, encoded, strict=True)
        ]

    def _render(self, hidden: Sequence[Message], add_generation_prompt: bool) -> str:
        return self._aliases.swap(require_text(self._template.render(hidden, add_generation_prompt), "The chat"))

    def _hidden(self, messages: Sequence[Message]) -> list[Message]:
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise CastironError('A chat must be a list of one or more messages: [{"role": "user", "content": "Hi"}].')
        try:
            return [self._hide(_checked(message, f"messages[{index}]")) for index, message in enumerate(messages)]
        except RecursionError as error:
            raise CastironError("A message is nested too deeply. Flatten it.") from error

    def _hide(self, value: object) -> Any:
        """A copy made of plain data, whose strings spell no special token."""
        match value:
            case str():
                return self._aliases.swap(value)
            case Mapping():
                return {self._hide(key): self._hide(item) for key, item in value.items()}
            case list() | tuple():
                return [self._hide(item) for item in value]
            case None | int() | float():
                return value
        # Any other object would hand its methods to the template, and its text would go unchecked.
        raise CastironError(f"A message holds a value of type {type(value).__name__}. Use only JSON data.")


def _tokens_touching(characters: range, spans: list[Span]) -> range:
    first = bisect_right(spans, characters.start, key=itemgetter(1))
    return range(first, bisect_left(spans, characters.stop, key=itemgetter(0)))


def _checked(message: object, subject: str) -> Message:
    if not isinstance(message, Mapping):
        raise CastironError(f'{subject} must be a mapping with "role" and "content", not {type(message).__name__}.')
    require_text(message.get("role"), f"The role of {subject}")
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "".join(_text_of(part, subject) for part in content)
    # Templates test whether a field is defined, and would print a null one as "None".
    fields = {key: value for key, value in message.items() if value is not None}
    return fields | {"content": require_text(content, f"The content of {subject}")}


def _text_of(part: object, subject: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise CastironError(f'Only text is supported: each part of {subject} must be {{"type": "text", "text": "..."}}.')
