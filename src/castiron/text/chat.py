"""From a conversation to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from castiron.errors import CastironError
from castiron.text.aliases import SpecialAliases
from castiron.text.unicode import require_text

Message = Mapping[str, Any]


class ChatEncoder:
    def __init__(self, backend: tokenizers.Tokenizer, source: str, named_tokens: Mapping[str, str]) -> None:
        from castiron.text.template import ChatTemplate  # Plain prompts do not pay for importing jinja2.

        self._template = ChatTemplate(source, named_tokens)
        self._aliases = SpecialAliases(backend)

    def encode(self, messages: Sequence[Message], add_generation_prompt: bool) -> list[int]:
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise CastironError('A chat must be a list of one or more messages: [{"role": "user", "content": "Hi"}].')
        try:
            hidden = [self._hide(_checked(message, f"messages[{index}]")) for index, message in enumerate(messages)]
        except RecursionError as error:
            raise CastironError("A message is nested too deeply. Flatten it.") from error
        rendered = require_text(self._template.render(hidden, add_generation_prompt), "The chat")
        return self._aliases.encode(self._aliases.swap(rendered))

    def _hide(self, value: object) -> object:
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
