"""What a caller may want of the logits beside the drawn tokens."""

from collections.abc import Sequence

import numpy as np

from castiron.ir.dtypes import Array

MOST_ALTERNATIVES = 20

Alternatives = dict[int, float]  # The likeliest ids and their log-probabilities, best first.


class Scores:
    """A request's watcher. Entries are kept under the position of the token that they describe."""

    def __init__(self, prompt: Sequence[int], alternatives: int, known_ids: int) -> None:
        self._prompt, self._count, self._known_ids = prompt, min(alternatives, known_ids), known_ids
        self.prompt_logprobs: dict[int, float] = {}
        self.alternatives: dict[int, Alternatives] = {}

    def __call__(self, first: int, logits: Array, log_sums: Array) -> None:
        for position, row, log_sum in zip(range(first + 1, first + 1 + len(logits)), logits, log_sums, strict=True):
            if position < len(self._prompt):
                self.prompt_logprobs[position] = float(row[self._prompt[position]] - log_sum)
            rest, best = row[: self._known_ids].copy(), Alternatives()
            for _ in range(self._count):  # For so few, this is faster than a partition, and orders ties by id.
                token = int(rest.argmax())
                best[token], rest[token] = float(rest[token] - log_sum), -np.inf
            self.alternatives[position] = best
