"""From what a user gives as a prompt to a checked request."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from castiron.errors import CastironError, require_integer
from castiron.generate.completion import Reader
from castiron.generate.sampling import Sampling
from castiron.generate.scheduler import Request
from castiron.ir.dtypes import Array
from castiron.models.buffers import CONTEXT
from castiron.runtime.blueprint import Blueprint
from castiron.text import Message, Tokenizer, has_tokenizer

Prompt = str | Sequence[int] | Sequence[Message] | Array

_MOST_CHARACTERS_A_TOKEN = 1024  # Lets a huge text be refused without tokenizing it.


class Prompter:
    """A model's tokenizer, limits and generation defaults. It needs no weights."""

    def __init__(self, blueprint: Blueprint) -> None:
        files = self._files = blueprint.files
        self.context, self.vocab = blueprint.compiled.bounds[CONTEXT], files.config.vocab
        self._longest_context = files.config.max_context
        self.tokenizer = Tokenizer(files.text_folder) if has_tokenizer(files.text_folder) else None
        self.sampling = Sampling.from_config(files.generation_settings)
        self.end_ids = frozenset(files.end_ids()).union(self.tokenizer.end_ids if self.tokenizer else ())

    @cached_property
    def text(self) -> Tokenizer:
        """The tokenizer, for uses that cannot do without."""
        return self.tokenizer or Tokenizer(self._files.text_folder)

    def reader(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        speculate: bool | None = None,
        **sampling: float | None,
    ) -> Reader:
        """A checked request, not yet submitted. See `Model.generate`."""
        if speculate:
            raise CastironError("Speculative decoding is not available. Leave speculate unset.")
        tokens = self.encode(prompt)
        wanted = self.context if max_tokens is None else require_integer("max_tokens", max_tokens, 0)
        request = Request(
            tokens,
            limit=min(len(tokens) + wanted, self.context),
            sampling=self.sampling.overridden(temperature=temperature, seed=seed, **sampling),
            end_ids=frozenset() if ignore_eos else self.end_ids,
        )
        if not isinstance(stop, Sequence | None):
            raise CastironError(f"stop must be a string or a list of strings, not {stop!r:.40}.")
        return Reader(request, self.text if stop else self.tokenizer, stop or ())

    def encode(self, prompt: Prompt) -> list[int]:
        ids: Any = prompt
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            ids = self.text.encode(prompt) or ([] if self.text.bos_id is None else [self.text.bos_id])
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            self._check_characters(sum(len(str(message)) for message in prompt))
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

    def _check_characters(self, count: int) -> None:
        if count > self.context * _MOST_CHARACTERS_A_TOKEN:
            raise self._too_long(f"{count:,} characters")

    def _too_long(self, size: str) -> CastironError:
        longer = f", or raise context (up to {self._longest_context:,})" * (self.context < self._longest_context)
        return CastironError(
            f"The prompt has {size}, and the context holds {self.context:,} tokens. Shorten it{longer}."
        )
