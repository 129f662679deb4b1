"""Keeps an answer within a JSON schema, through llguidance."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from castiron.errors import CastironError
from castiron.ir.dtypes import Array
from castiron.text import Tokenizer

MOST_SCHEMA_OBJECTS = 1000  # llguidance follows references by recursion, and a few thousand overflow its stack.

# With free white space, a small model can go on with blank lines for ever.
_SEPARATORS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPECIAL_MARK = b"\xff"  # llguidance's, before the bytes of a token that no text may use.
_LEAD = "\x02"  # Merges with nothing, and takes the space that some tokenizers put before a text.
_ADVICE = {"NoExtension": "No text can meet it.", "coerce_one_of": "Its oneOf has choices that overlap. Use anyOf."}


class _Spelling:
    """A tokenizer as llguidance wants it. Text that a schema forces stays text, even if it spells a special token."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_ids: list[int]) -> None:
        self._tokenizer, self._skipped = tokenizer, len(tokenizer.encode_batch([_LEAD])[0])
        special = tokenizer.special_ids.union(end_ids)
        self.eos_token_id, self.special_token_ids = end_ids[0], sorted(special)
        self.tokens = [_SPECIAL_MARK * (each in special) + tokenizer.bytes_of(each) for each in range(tokenizer.size)]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_batch([_LEAD + text.decode()], literal=True)[0][self._skipped :]


class Vocabulary:
    """It takes up to a second to make."""

    def __init__(self, tokenizer: Tokenizer, known_ids: int, end_ids: Collection[int]) -> None:
        if not (ends := sorted(each for each in end_ids if 0 <= each < known_ids)):
            raise CastironError("A JSON schema needs an end token, and this model's files name none.")
        self._tokens = LLTokenizer(TokenizerWrapper(_Spelling(tokenizer, ends)), eos_token=ends)

    def grammar(self, schema: Mapping[str, Any]) -> "Grammar":
        objects = list[object]()
        try:
            json.loads(text := json.dumps(schema), object_hook=objects.append)
            source = LLMatcher.grammar_from_json_schema(text, _SEPARATORS)
        except (ValueError, TypeError, RecursionError) as error:
            raise CastironError(f"The JSON schema cannot be read ({error}).") from error
        if len(objects) > MOST_SCHEMA_OBJECTS:
            raise CastironError(f"The JSON schema has {len(objects):,} objects, and may have {MOST_SCHEMA_OBJECTS:,}.")
        return Grammar(LLMatcher(self._tokens, source, log_level=0, limits=LLParserLimits(verbose_errors=False)))


class Grammar:
    """A request's constraint."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher, self._consumed = matcher, 0
        self(())  # A schema that cannot be met is refused before any work.

    def __call__(self, generated: Sequence[int]) -> Array:
        if fresh := list(generated[self._consumed :]):
            self._consumed = len(generated)
            self._matcher.consume_tokens(fresh)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = self._matcher.get_error().replace("<non-verbose/>", "").strip()
            cause = next((advice for sign, advice in _ADVICE.items() if sign in cause), cause)
            raise CastironError(f"The JSON schema cannot be followed: {cause:.300}")
        return np.frombuffer(bits, np.int32)
