"""From what a user gives as a prompt to a checked request."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from castiron.errors import CastironError, require_integer
from castiron.generate.completion import Reader
from castiron.generate.request import Request
from castiron.generate.sampling import Sampling
from castiron.generate.scores import MOST_ALTERNATIVES, Scores
from castiron.ir.dtypes import Array
from castiron.models.buffers import CONTEXT
from castiron.runtime.blueprint import Blueprint
from castiron.runtime.files import ModelFiles
from castiron.text import Message, Tokenizer, has_tokenizer

if TYPE_CHECKING:
    from castiron.generate.grammar import Vocabulary

Prompt = str | Sequence[int] | Sequence[Message] | Array

# Characters for each token of the context. They let a huge text be refused without tokenizing all of it.
_SAMPLED_CHARACTERS, _MOST_CHARACTERS = 64, 1024


class PromptTooLong(CastironError):
    pass


class Prompter:
    """A model's tokenizer, limits and generation defaults. It needs no weights."""

    def __init__(self, blueprint: Blueprint) -> None:
        files = self._files = blueprint.files
        self.context, self.vocab = blueprint.compiled.bounds[CONTEXT], files.config.vocab
        self._longest_context = files.config.max_context
        self.tokenizer = Tokenizer(files.text_folder) if has_tokenizer(files.text_folder) else None
        self.known_ids = min(self.tokenizer.size, self.vocab) if self.tokenizer else self.vocab
        self._speculate = blueprint.compiled.backend.traits.invariant or blueprint.draft is not None
        self.sampling = Sampling.from_config(files.generation_settings)
        self.end_ids = frozenset(files.end_ids()).union(self.tokenizer.end_ids if self.tokenizer else ())
        if blueprint.draft:
            self._check_draft(blueprint.draft.files)

    def _check_draft(self, draft: ModelFiles) -> None:
        """Another vocabulary would harm only speed, so some of the ids are enough to tell."""
        if self.tokenizer and has_tokenizer(draft.text_folder):
            own, theirs = self.tokenizer, Tokenizer(draft.text_folder)
            ids = range(0, min(own.size, theirs.size), 61)
            alike = sum(own.piece(each) == theirs.piece(each) for each in ids) > 0.9 * len(ids)
        else:
            alike = draft.config.vocab == self.vocab
        if not alike:
            raise CastironError("The draft model has another vocabulary. Choose a smaller model of the same family.")

    @cached_property
    def text(self) -> Tokenizer:
        """The tokenizer, for uses that cannot do without."""
        return self.tokenizer or Tokenizer(self._files.text_folder)

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        if not find_spec("llguidance"):
            raise CastironError(
                "A JSON schema needs the serve extra. In Castiron's folder, run: pip install '.[serve]'"
            )
        from castiron.generate.grammar import Vocabulary

        return Vocabulary(self.text, self.known_ids, self.end_ids)

    def reader(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        speculate: bool | None = None,
        *,
        json_schema: Mapping[str, Any] | None = None,
        top_logprobs: int | None = None,
        score_prompt: bool = False,
        **sampling: float | None,
    ) -> Reader:
        """A checked request, not yet submitted. See `Model.generate`."""
        tokens = self.encode(prompt)
        wanted = self.context if max_tokens is None else require_integer("max_tokens", max_tokens, 0)
        request = Request(
            tokens,
            limit=min(len(tokens) + wanted, self.context),
            sampling=self.sampling.overridden(temperature=temperature, seed=seed, **sampling),
            end_ids=frozenset() if ignore_eos else self.end_ids,
            speculate=self._speculate if speculate is None else speculate,
        )
        if json_schema is not None:
            if ignore_eos:
                raise CastironError("A JSON schema ends the text with an end token, so it cannot go with ignore_eos.")
            request.constraint = self.vocabulary.grammar(json_schema)
        if top_logprobs or score_prompt:
            count = require_integer("top_logprobs", top_logprobs or 0, 0, MOST_ALTERNATIVES)
            request.watcher = Scores(tokens.copy(), count, self.known_ids)
            request.watched = 0 if score_prompt else len(tokens) - 1
        if not isinstance(stop, Sequence | None):
            raise CastironError(f"stop must be a string or a list of strings, not {stop!r:.40}.")
        return Reader(request, self.text if stop else self.tokenizer, stop or ())

    def encode(self, prompt: Prompt) -> list[int]:
        ids: Any = prompt
        if isinstance(prompt, str):
            self._check_size(prompt)
            ids = self.text.encode(prompt) or ([] if self.text.bos_id is None else [self.text.bos_id])
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            self._check_size("".join(map(str, prompt)))
            ids = self.text.encode_chat(ids)
        return self.check(ids)

    def check(self, ids: Any) -> list[int]:
        listed = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(listed, list | tuple | range) or not all(
            issubclass(kind, int | np.integer) for kind in set(map(type, listed))
        ):
            raise CastironError("A prompt must be a string, a flat list of token ids or a list of chat messages.")
        if not listed:
            raise CastironError("The prompt is empty. Give at least one token.")
        if len(listed) > self.context:
            raise self._too_long(f"{len(listed):,} tokens")
        if not 0 <= min(listed) <= max(listed) < self.vocab:
            stray = min(listed) if min(listed) < 0 else max(listed)
            raise CastironError(f"The prompt holds the id {stray}, and this model's ids are 0 to {self.vocab - 1}.")
        return list(map(int, listed))

    def _check_size(self, text: str) -> None:
        sample = text[: self.context * _SAMPLED_CHARACTERS]
        if len(text) > self.context * _MOST_CHARACTERS or (
            len(text) > 2 * len(sample) and len(self.text.encode_batch([sample])[0]) > 4 * self.context
        ):
            raise self._too_long(f"{len(text):,} characters")

    def _too_long(self, size: str) -> PromptTooLong:
        longer = f", or raise context (up to {self._longest_context:,})" * (self.context < self._longest_context)
        return PromptTooLong(
            f"The prompt has {size}, and the context holds {self.context:,} tokens. Shorten it{longer}."
        )
