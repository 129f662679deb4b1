"""The kinds of generation work, and what each side must offer to be timed on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from benchmarks.alternation import Setup
from benchmarks.checkpoints import Checkpoint

_COMMON_IDS = 49152  # The smallest vocabulary among the models.


@dataclass(frozen=True)
class Throughput:
    """With no `new_tokens`, the time from a prompt to its first token. Otherwise, the time for that many more."""

    model: Checkpoint
    weights: str  # In capitals, every side reads llama.cpp's GGUF file of that type.
    prompt_tokens: int = 0
    new_tokens: int = 0
    repeats: int = 1  # In each round, for work that is too brief to time once.

    @property
    def tokens(self) -> int:
        return self.new_tokens or self.prompt_tokens

    @property
    def name(self) -> str:
        work = "decode" if self.new_tokens else "prefill"
        after = f" after {self.prompt_tokens:,}" if self.new_tokens and self.prompt_tokens else ""
        return f"{self.model.name} {self.weights} {work} {self.tokens:,}{after}"

    def prompts(self) -> Iterator[list[int]]:
        """The same series for each side, with no prompt twice, so that no prefix cache can help."""
        random = np.random.default_rng(0)
        while True:
            yield random.integers(_COMMON_IDS, size=max(self.prompt_tokens, 1)).tolist()


@dataclass(frozen=True)
class Start:
    """From the start of a process to the first token of a chat answer, with the model's files in the page cache."""

    model: Checkpoint
    kernels_cached: bool
    file_type: str | None = None  # Of a GGUF file to start from.

    question = "What is the capital of France?"
    tokens = None

    @property
    def name(self) -> str:
        model = f"{self.model.name} {self.file_type} GGUF" if self.file_type else self.model.name
        return f"{model} start to first token, {'warm' if self.kernels_cached else 'empty'} kernel cache"


Case = Throughput | Start


class Side(Protocol):
    """Each side is a module with these names."""

    NAME: str

    def version(self) -> str: ...

    def setups(self, case: Case, threads: int) -> list[Setup]:
        """The ways in which it can run a case, of which the fastest counts. Empty if it has none."""
