"""Packs samples into micro-batches, with no padding, and runs a loss graph on them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from castiron.backends import Traits
from castiron.errors import CastironError
from castiron.ir.dims import Dim, Sizes, round_up
from castiron.ir.dtypes import Array
from castiron.models.buffers import CONTEXT, TOKENS
from castiron.primitives import NO_TARGET
from castiron.runtime.program import Program

Sample = Sequence[int] | Array | Mapping[str, Any]  # Ids, or {"ids": ..., "loss_mask": ...}.

_FEWEST_CHUNK_ROWS = 128


def loss_chunks(tokens: int, vocab: int, traits: Traits) -> dict[Dim, int]:
    """The run-time size of each chunk of the loss, and its bound."""
    count = -(-tokens // max(traits.chunk_logits // vocab, _FEWEST_CHUNK_ROWS))
    rows = min(round_up(-(-tokens // count), traits.row_multiple), tokens)
    return {Dim(f"predicted{index}"): rows for index in range(count)}


class Checked(NamedTuple):
    index_in_step: int
    ids: Array
    predicts: Array  # For each token, whether the one after it is a target.


class Batches:
    def __init__(self, program: Program, vocab: int) -> None:
        self._program, self._vocab = program, vocab
        self._context, self._tokens = (program.compiled.bounds[dim] for dim in (CONTEXT, TOKENS))
        self._chunks = loss_chunks(self._tokens, vocab, program.compiled.backend.traits)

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

    def losses(
        self,
        samples: Iterable[Checked],
        segment: str,
        suffix: str = "",
        run_last: Callable[[Sizes], None] | None = None,
    ) -> Iterator[Callable[[], list[Array]]]:
        """Run `segment` on every micro-batch. Gives each chunk's losses, as `Program.read_later` does."""
        for batch, following in pairwise(chain(self._micro_batches(samples), [[]])):
            sizes, counts = self._fill(batch)
            if run_last and not following:
                run_last(sizes)
            else:
                self._program.run(sizes, segment)
            for index, count in enumerate(filter(None, counts)):
                yield self._program.read_later(count, f"losses{index}{suffix}")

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

    def _padding(self, count: int, bound: int) -> int:
        return min(round_up(count, self._program.compiled.backend.traits.row_multiple), bound) - count

    def _fill(self, batch: list[Checked]) -> tuple[Sizes, list[int]]:
        """Write a micro-batch's inputs. Gives its sizes, and how many losses of each chunk count."""
        spare = self._padding(sum(len(sample.ids) for sample in batch), self._tokens)
        for length in (min(spare - first, self._context) for first in range(0, spare, self._context)):
            batch = [*batch, Checked(0, np.zeros(length, np.int32), np.zeros(length, bool))]
        lengths = np.array([len(sample.ids) for sample in batch])
        ids = np.concatenate([sample.ids.astype(np.int32) for sample in batch])
        inputs = {
            "token_ids": ids,
            "positions": np.arange(len(ids)) - np.repeat(lengths.cumsum() - lengths, lengths),
            "lengths": np.repeat(lengths, lengths),
            "samples": np.repeat([sample.index_in_step for sample in batch], lengths),
        }
        rows, sizes, counts = np.flatnonzero(np.concatenate([sample.predicts for sample in batch])), {}, []
        for index, (dim, bound) in enumerate(self._chunks.items()):
            chunk = rows[index * bound : (index + 1) * bound]
            idle = np.arange(self._padding(len(chunk), bound))
            inputs[f"loss_rows{index}"] = np.append(chunk, idle)
            inputs[f"targets{index}"] = np.append(ids[chunk + 1], np.full_like(idle, NO_TARGET))
            sizes[dim] = len(chunk) + len(idle)
            counts.append(len(chunk))
        for name, values in inputs.items():
            self._program.input(name)[: len(values)] = values
        return {TOKENS: len(ids), **sizes}, counts


def total(chunks: Iterable[Callable[[], list[Array]]]) -> tuple[float, int]:
    """The sum of the losses, and how many there are."""
    loss, count = 0.0, 0
    for (losses,) in (read() for read in chunks):
        loss, count = loss + float(losses.sum(dtype=np.float64)), count + len(losses)
    return loss, count


def require_targets(count: int) -> int:
    if not count:
        raise CastironError("No sample has a token to predict. Each needs two ids or more, and a 1 in any loss_mask.")
    return count
