"""What `castiron.load` returns."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any

import numpy as np

from castiron.errors import CastironError
from castiron.generate.completion import Completion, Reader
from castiron.generate.engine import Engine
from castiron.generate.prompts import Prompt, Prompter
from castiron.generate.request import Request
from castiron.generate.stepper import Stepper
from castiron.ir.dtypes import Array
from castiron.runtime.blueprint import Blueprint, LoadOptions
from castiron.runtime.files import text_folder_of
from castiron.text import Tokenizer

Progress = Callable[[int, int], None]  # Gets how many of the prompt's tokens are done, and their number.


class Model:
    """A model in memory, ready to run. Threads may share it; their requests then share its steps."""

    def __init__(self, blueprint: Blueprint, prompter: Prompter) -> None:
        self.prompter, self.program = prompter, blueprint.build()
        self.config, self.context, self.tokenizer = blueprint.files.config, prompter.context, prompter.tokenizer
        self.plan, self.device = self.program.compiled.plan, blueprint.compiled.backend.description
        self._max_batch, remember = blueprint.options.max_batch, blueprint.options.prefix_cache
        remember = blueprint.compiled.backend.traits.invariant if remember is None else remember
        draft = Stepper(blueprint.draft.build(), prompter.known_ids, remember) if blueprint.draft else None
        self.engine = Engine(Stepper(self.program, prompter.known_ids, remember), draft)

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        speculate: bool | None = None,
        **settings: Any,
    ) -> Completion:
        """Continue a string as it is, a list of ids, or a list of chat messages.

        `settings` takes top_k, top_p, min_p, repetition_penalty, presence_penalty and frequency_penalty; json_schema;
        top_logprobs and score_prompt. Those left at None come from the model's generation config; the seed is then
        fresh, the length open, and speculation on where it changes no token.
        """
        return self.generate_batch([prompt], max_tokens, temperature, seed, stop, ignore_eos, speculate, **settings)[0]

    def generate_batch(self, prompts: Iterable[Prompt], *settings: Any, **named: Any) -> list[Completion]:
        """What `generate` gives for each prompt with these settings, computed together."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise CastironError("generate_batch takes a list of prompts. For one string, use generate.")
        readers = [self.prompter.reader(prompt, *settings, **named) for prompt in prompts]
        for _ in self._follow(readers):
            pass
        return [reader.completion for reader in readers if reader.completion]

    def stream(
        self, prompt: Prompt, *settings: Any, on_progress: Progress | None = None, **named: Any
    ) -> Generator[str, None, Completion]:
        """Pieces of the text that `generate` gives. The generator's return value is the completion."""
        reader = self.prompter.reader(prompt, *settings, **named)

        def pieces() -> Generator[str, None, Completion]:
            reporting = on_progress
            for piece in self._follow([reader]):
                if reporting:
                    done = min(reader.request.computed, reader.prompt_tokens)
                    reporting(done, reader.prompt_tokens)
                    reporting = reporting if done < reader.prompt_tokens else None
                if piece:
                    yield piece
            assert reader.completion
            return reader.completion

        return pieces()

    def logits(self, ids: Sequence[int] | Array) -> Array:
        """float32 [len(ids), vocab]: the scores of the token after each position."""
        tokens = self.prompter.check(ids)
        result = np.empty((len(tokens), self.config.vocab), np.float32)

        def keep(first: int, rows: Array, log_sums: Array) -> None:
            result[first : first + len(rows)] = rows

        for _ in self._follow([Reader(Request(tokens, len(tokens), watcher=keep), None, ())]):
            pass
        return result

    def capture(self, ids: Sequence[int] | Array, names: Iterable[str]) -> dict[str, Array | None]:
        """Buffers such as "layers.3.attn_probs", after a pass over these tokens. One that this model lacks is None."""
        from castiron.generate.capture import Capturer

        if isinstance(names, str) or not isinstance(names, Iterable):
            raise CastironError("capture takes a list of names, such as ['layers.0.attn_probs'].")
        return Capturer(self.program)(self.prompter.check(ids), list(names))

    def _follow(self, readers: list[Reader]) -> Generator[str, None, None]:
        """Run requests to their ends, and yield each one's new text after every step."""
        queued, active = iter(readers), list[Reader]()

        def any_news() -> bool:
            return any(reader.has_news() for reader in active)

        try:
            while True:
                active += islice(queued, self._max_batch - len(active))
                if not active:
                    return
                self.engine.step_for([each.request for each in active], any_news)
                for reader in active:
                    yield reader.read() if reader.has_news() else ""
                active[:] = [reader for reader in active if not reader.completion]
        finally:
            for reader in active:
                reader.cancel()


def load(
    source: str | os.PathLike[str],
    device: str = "auto",
    weights: str | None = None,
    context: int | None = None,
    threads: int | None = None,
    adapter: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Model:
    """Compile a model, given by its Hugging Face id, its folder or its GGUF file, and load its weights.

    device: "auto" (a GPU if one is usable), "cpu", "cuda", "cuda:N", or "reference" for the slow NumPy back end.
    weights: None keeps what is stored; "f32", "bf16", "f16", "q8_0" or "q4_0" converts while loading.
    context: the most tokens in one sequence. None is the model's limit, up to 8,192.
    threads: None is one for each physical core that the process may use.
    adapter: a PEFT LoRA adapter's folder or id. `source` may also be one, and its base model is then loaded.
    options: draft, cache_tokens, max_batch, chunk_tokens, prefix_cache, random_weights and guard; see docs/python.md.
    """
    if unknown := options.keys() - {field.name for field in fields(LoadOptions)}:
        raise CastironError(f"load has no option {min(unknown)!r}. Check its spelling.")
    blueprint = Blueprint.read(
        source,
        LoadOptions(device=device, weights=weights, context=context, threads=threads, adapter=adapter, **options),
    )
    return Model(blueprint, Prompter(blueprint))


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    return Tokenizer(text_folder_of(source))
