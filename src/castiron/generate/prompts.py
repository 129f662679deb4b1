"""From what a user gives as a prompt to a checked request."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from castiron.checkpoints import read_json
from castiron.errors import CastironError, require_integer
from castiron.generate.completion import Reader
from castiron.generate.sampling import Sampling
from castiron.generate.scheduler import Request
from castiron.ir.dtypes import Array
from castiron.models import Options
from castiron.models.buffers import CONTEXT
from castiron.runtime.blueprint import Blueprint
from castiron.text import Message, Tokenizer

Prompt = str | Sequence[int] | Sequence[Message] | Array

_MOST_CHARACTERS_A_TOKEN = 1024  # Lets a huge text be refused without tokenizing it.


class Prompter:
    """A model's tokenizer, limits and generation defaults. It needs no weights."""

    def __init__(self, blueprint: Blueprint) -> None:
        folder = self._folder = blueprint.folder
        self.context, self.vocab = blueprint.compiled.bounds[CONTEXT], blueprint.config.vocab
        self._longest_context = blueprint.config.max_context
        self.tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
        paths = [folder / name for name in ("config.json", "generation_config.json")]
        configs = [Options(read_json(path), str(path)) for path in paths if path.exists()]
        self.sampling = Sampling.from_config(configs[-1])
        self.end_ids = frozenset(self.tokenizer.end_ids if self.tokenizer else ()).union(*map(_end_ids, configs))

    @cached_property
    def text(self) -> Tokenizer:
        """The tokenizer, for uses that cannot do without."""
        return self.tokenizer or Tokenizer(self._folder)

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
        if request.limit == len(tokens):
            request.finish_reason = "length"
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
        if not isinstance(listed, list | tuple | range) or not all(isinstance(i, int | np.integer) for i in listed):
            raise CastironError("A prompt must be a string, a flat list of token ids or a list of chat messages.")
        if not listed:
            raise CastironError("The prompt is empty. Give at least one token.")
        if len(listed) > self.context:
            raise self._too_long(f"{len(listed):,} tokens")
        if not 0 <= min(listed) <= max(listed) < self.vocab:
            stray = min(listed) if min(listed) < 0 else max(listed)
            raise CastironError(f"The prompt holds the id {stray}, and this model's ids are 0 to {self.vocab - 1}.")
        return [int(token) for token in listed]

    def _check_characters(self, count: int) -> None:
        if count > self.context * _MOST_CHARACTERS_A_TOKEN:
            raise self._too_long(f"{count:,} characters")

    def _too_long(self, size: str) -> CastironError:
        longer = f", or raise context (up to {self._longest_context:,})" * (self.context < self._longest_context)
        return CastironError(
            f"The prompt has {size}, and the context holds {self.context:,} tokens. Shorten it{longer}."
        )


def _end_ids(config: Options) -> list[int]:
    value = config.values.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(each, int) for each in ids):
        config.refuse("eos_token_id", "it must be an id or a list of ids")
    return ids
