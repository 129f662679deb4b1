"""Packs samples into micro-batches, with no padding, and runs a loss graph on them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from castiron.errors import CastironError
from castiron.ir.dims import Dim
from castiron.ir.dtypes import Array
from castiron.models.buffers import CONTEXT, TOKENS
from castiron.runtime.program import Program

Sample = Sequence[int] | Array | Mapping[str, Any]  # Ids, or {"ids": ..., "loss_mask": ...}.

_CHUNK_LOGITS, _FEWEST_CHUNK_ROWS = 16 << 20, 128


def loss_chunks(tokens: int, vocab: int) -> dict[Dim, int]:
    """The run-time size of each chunk of the loss, and its bound."""
    count = -(-tokens // max(_CHUNK_LOGITS // vocab, _FEWEST_CHUNK_ROWS))
    return {Dim(f"predicted{index}"): -(-tokens // count) for index in range(count)}


class Checked(NamedTuple):
    index_in_step: int
    ids: Array
    predicts: Array  # For each token, whether the one after it is a target.


class Batches:
    def __init__(self, program: Program, vocab: int) -> None:
        self._program, self._vocab = program, vocab
        self._context, self._tokens = (program.compiled.bounds[dim] for dim in (CONTEXT, TOKENS))
        self._chunks = loss_chunks(self._tokens, vocab)

    def check(self, samples: Iterable[Sample]) -> Iterator[Checked]:
        if isinstance(samples, str | Mapping) or not isinstance(samples, Iterable):
            raise CastironError("samples must be a list of samples, each a list of token ids.")
        return (self._check(index, sample) for index, sample in enumerate(samples))

    def _check(self, index: int, sample: Sample) -> Checked:
        fields = sample if isinstance(sample, Mapping) else {"ids": sample}
        try:
            ids = np.asarray(fields.get("ids"))
            mask = np.ones(ids.shape, bool) if fields.get("loss_mask") is None else np.asarray(fields["loss_mask"])
        except ValueError:
            ids = mask = np.empty(())
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu") or fields.keys() - {"ids", "loss_mask"}:
            raise CastironError(f'Sample {index} must be a list of token ids, or {{"ids": ..., "loss_mask": ...}}.')
        if mask.shape != ids.shape or not np.array_equal(mask, mask.astype(bool)):
            raise CastironError(f"The loss_mask of sample {index} must hold a 0 or a 1 for each of its {len(ids)} ids.")
        if len(ids) > self._context:
            raise CastironError(
                f"Sample {index} has {len(ids):,} tokens, and the context holds {self._context:,}. "
                "Split it, or raise context."
            )
        if len(strays := ids[(ids < 0) | (ids >= self._vocab)]):
            raise CastironError(
                f"Sample {index} holds the id {strays[0]}, and this model's ids are 0 to {self._vocab - 1}."
            )
        return Checked(index, ids, np.append(mask[1:].astype(bool), False))

    def total_loss(self, samples: Iterable[Checked], segment: str, suffix: str = "") -> tuple[float, int]:
        """Run `segment` on every micro-batch. Gives the sum of the losses, and how many there are."""
        total, predicted = 0.0, 0
        for batch in self._micro_batches(samples):
            counts = self._fill(batch)
            self._program.run({TOKENS: sum(len(sample.ids) for sample in batch), **counts}, segment)
            for index, count in enumerate(counts.values()):
                total += float(self._program[f"losses{index}{suffix}"][:count].sum(dtype=np.float64))
                predicted += count
        return total, predicted

    def mean_loss(self, samples: Iterable[Sample], segment: str, suffix: str = "") -> float:
        total, predicted = self.total_loss(self.check(samples), segment, suffix)
        return total / require_targets(predicted)

    def _micro_batches(self, samples: Iterable[Checked]) -> Iterator[list[Checked]]:
        batch, room = list[Checked](), self._tokens
        for sample in (each for each in samples if each.predicts.any()):
            if len(sample.ids) > room:
                yield batch
                batch, room = [], self._tokens
            batch.append(sample)
            room -= len(sample.ids)
        if batch:
            yield batch

    def _fill(self, batch: list[Checked]) -> dict[Dim, int]:
        """Write a micro-batch's inputs, and give the size of each chunk of its loss."""
        lengths = np.array([len(sample.ids) for sample in batch])
        ids = np.concatenate([sample.ids.astype(np.int32) for sample in batch])
        inputs = {
            "token_ids": ids,
            "positions": np.arange(len(ids)) - np.repeat(lengths.cumsum() - lengths, lengths),
            "lengths": np.repeat(lengths, lengths),
            "samples": np.repeat([sample.index_in_step for sample in batch], lengths),
        }
        rows, counts = np.flatnonzero(np.concatenate([sample.predicts for sample in batch])), {}
        for index, (dim, bound) in enumerate(self._chunks.items()):
            chunk = rows[index * bound : (index + 1) * bound]
            inputs[f"loss_rows{index}"], inputs[f"targets{index}"], counts[dim] = chunk, ids[chunk + 1], len(chunk)
        for name, values in inputs.items():
            self._program[name][: len(values)] = values
        return counts


def require_targets(count: int) -> int:
    if not count:
        raise CastironError("No sample has a token to predict. Each needs two ids or more, and a 1 in any loss_mask.")
    return count
