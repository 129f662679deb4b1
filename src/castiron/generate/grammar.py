"""Keeps an answer within a JSON schema, through llguidance."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from castiron.errors import CastironError
from castiron.ir.dtypes import Array
from castiron.text import Tokenizer

# With free white space, a small model can go on with blank lines for ever.
_SEPARATORS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Vocabulary:
    """A tokenizer's tokens as bytes. It takes up to a second to make."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Collection[int]) -> None:
        self._end_ids = sorted(each for each in end_ids if each < min(size, tokenizer.size))
        try:
            self._tokens = LLTokenizer(tokenizer.as_json(), tokenizer.size, self._end_ids or None)
        except ValueError as error:
            raise CastironError(f"llguidance cannot use this model's tokenizer ({error}).") from error

    def grammar(self, schema: Mapping[str, Any]) -> "Grammar":
        if not self._end_ids:
            raise CastironError("A JSON schema needs an end token, and this model's files name none.")
        try:
            source = LLMatcher.grammar_from_json_schema(json.dumps(schema), _SEPARATORS)
        except (ValueError, TypeError, RecursionError) as error:
            raise CastironError(f"The JSON schema cannot be read ({error}).") from error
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
            raise CastironError(f"The JSON schema cannot be followed: {self._matcher.get_error().strip():.300}")
        return np.frombuffer(bits, np.int32)
