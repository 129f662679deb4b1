"""Finding what the assistant wrote in a rendered chat, with no help from the template.

The chat is rendered a second time with marks around each message's text. What lies between one message and the next
is then the template's own, and holds the end token and the header. Rendering every prefix of the chat instead would
take quadratic time, and fails for templates that treat the last turn differently.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from castiron.errors import CastironError

Render = Callable[[Sequence[Mapping[str, Any]], bool], str]


class ReplyFinder:
    def __init__(self, render: Render, special_token: re.Pattern[str]) -> None:
        self._render = render
        self._special_token = special_token
        self._secret = str(int.from_bytes(os.urandom(16)))
        self._mark = re.compile(rf"{self._secret}(\d{{10}})([01])")

    def find(self, messages: Sequence[Mapping[str, Any]], text: str, first: int) -> list[range]:
        """The characters of `text` that make each assistant turn from message `first` on, up to its end token."""
        parts = self._mark.split(self._render([self._marked(*each) for each in enumerate(messages)], False))
        stretches, marks = parts[::3], list(zip(map(int, parts[1::3]), parts[2::3], strict=True))
        if "".join(stretches) != text:
            raise _untraceable("rewrites the messages")

        wanted = {index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"}
        if missing := wanted - {index for index, side in marks if side == "1"}:
            raise _untraceable(f"leaves out messages[{min(missing)}]")

        replies, position = [], 0
        for at, (index, side) in enumerate(marks):
            position += len(stretches[at])
            if side == "1" and index in wanted:
                if at and marks[at - 1] == (index, "0"):
                    length = len(self._after_header(stretches[at - 1]) + stretches[at])
                elif self._header and self._header in stretches[at]:  # Reasoning templates cut off the first mark.
                    length = len(self._after_header(stretches[at]))
                else:
                    raise _untraceable(f"rewrites messages[{index}]")
                end_token = self._special_token.search(stretches[at + 1])
                replies.append(range(position - length, position + (end_token.end() if end_token else 0)))
        return replies

    def _marked(self, index: int, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """The marks go inside any outer whitespace, so that a template can still trim it."""
        content = message["content"]
        core = content.strip()
        if message["role"] == "system" or (not core and message["role"] != "assistant"):
            return message  # Templates test whether these are empty, and take switches out of a system message.
        start = len(content) - len(content.lstrip())
        mark = f"{self._secret}{index:010}"
        return {**message, "content": f"{content[:start]}{mark}0{core}{mark}1{content[start + len(core) :]}"}

    def _after_header(self, text: str) -> str:
        """The end of `text` that a model would have to write itself, such as the space after [/INST]."""
        if self._header and self._header in text:
            return text.partition(self._header)[2]
        return text[len(text.rstrip()) :]

    @cached_property
    def _header(self) -> str:
        """What the template adds to ask for a reply."""
        try:
            closed, asking = (self._render([{"role": "user", "content": "Hi"}], flag) for flag in (False, True))
        except CastironError:  # The template insists on another opening, such as a system message.
            return ""
        return asking[len(os.path.commonprefix([closed, asking])) :]  # noqa: RUF071 (these are not paths)


def _untraceable(cause: str) -> CastironError:
    return CastironError(
        f"The chat template {cause}, so the assistant's words cannot be told from the rest. "
        "Use a template that writes each message's content, or train on text records."
    )
