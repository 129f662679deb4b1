"""What a record means, whichever format it came in."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from castiron.errors import CastironError
from castiron.text import Message
from castiron.text.unicode import require_text

KINDS = (("text",), ("prompt", "completion"), ("messages",))
KEYS = tuple(key for kind in KINDS for key in kind)
EXPECTED = '"text", "prompt" with "completion", or "messages"'

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class Record(NamedTuple):
    where: str  # Such as "chats.jsonl, line 3".
    fields: object


class Pair(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    first_reply: int  # Earlier messages are only the prompt.


def interpret(record: object, has_chat_template: bool) -> str | Pair | Chat:
    match _fields_of_one_kind(record):
        case {"text": text}:
            return require_text(text, 'The "text"')
        case {"messages": messages}:
            return Chat(_messages(parse_json(messages) if isinstance(messages, str) else messages, "messages"), 0)
        case {"prompt": str(prompt), "completion": str(completion)} if not has_chat_template:
            return Pair(require_text(prompt, 'The "prompt"'), require_text(completion, 'The "completion"'))
        case fields:
            prompt_turns = _turns(fields, "prompt", "user")
            return Chat(prompt_turns + _turns(fields, "completion", "assistant"), len(prompt_turns))


def plain(name: str) -> str:
    """A key or a role, whatever its letter case and padding."""
    return name.strip().lower()


def names_a_kind(keys: Iterable[str]) -> bool:
    names = set(map(plain, keys))
    return any(map(names.issuperset, KINDS))


def listed(keys: Iterable[str]) -> str:
    names = ", ".join(f'"{key}"' for key in keys) or "none"
    return names if len(names) <= 200 else f"{names[:200]}..."


def parse_json(text: str) -> object:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise CastironError("The JSON is nested too deeply. Flatten it.") from error
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20].strip()
        cause = error.msg.removesuffix(" at")
        raise CastironError(f"This is not valid JSON ({cause}, near {near!r}). Mend it.") from error
    except ValueError as error:
        raise CastironError("A number in the JSON has too many digits. Put it in quotes.") from error


def _fields_of_one_kind(record: object) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise CastironError(f"The record is {record!r:.40}, not an object. Write an object with {EXPECTED}.")
    fields = {key: value for key, value in _with_plain_keys(record, KEYS).items() if value is not None}
    # A table that mixes kinds leaves the other kinds' cells empty.
    filled = {key for key in KEYS if fields.get(key, "") != ""}
    if filled == {"prompt", "messages"}:  # Many chat sets repeat the first message as "prompt".
        filled = {"messages"}
    kinds = [kind for kind in KINDS if filled.intersection(kind)]
    if len(kinds) > 1:
        raise CastironError(f"The record mixes kinds, with the keys {listed(record)}. Keep only {EXPECTED}.")
    for kind in kinds or KINDS:
        if fields.keys() >= set(kind):
            return {key: fields[key] for key in kind}
    found = listed(key for key, value in record.items() if value is not None)
    raise CastironError(f"A record needs {EXPECTED}, and the keys with a value here are {found}. Rename or add keys.")


def _with_plain_keys(fields: Mapping[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    renamed = {}
    for key, value in fields.items():
        name = plain(key) if plain(key) in known else key
        if name in renamed:
            raise CastironError(f'The key "{name}" appears twice among {listed(fields)}. Remove one.')
        renamed[name] = value
    return renamed


def _turns(fields: Mapping[str, object], key: str, role: str) -> list[Message]:
    value = fields[key]
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise CastironError(f'The "{key}" is {value!r:.40}. Make it a string or a list of messages.')
    return _messages(value, key)


def _messages(value: object, key: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise CastironError(f'The "{key}" must be a list of messages, such as [{{"role": "user", "content": "Hi"}}].')
    return [_message(message, f"{key}[{index}]") for index, message in enumerate(value)]


def _message(fields: Mapping[str, Any], subject: str) -> Message:
    message = _with_plain_keys(fields, ("role", "content"))
    if not message.keys() >= {"role", "content"}:
        raise CastironError(f'The keys of {subject} are {listed(fields)}. Give it "role" and "content".')
    role = plain(str(message["role"]))
    if role not in _ROLES:  # A template would write "gpt" or "asistant" without complaint, and nothing would count.
        raise CastironError(f"The role of {subject} is {message['role']!r:.40}. Use one of {listed(_ROLES)}.")
    return message | {"role": role}
