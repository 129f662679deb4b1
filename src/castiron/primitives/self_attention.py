"""Attention with no cache, but with dropout and a gradient. Its operands have names, and lie in one of three ways.

- In training, samples lie end to end in [tokens, heads * head_dim]. They are placed by `positions`, `lengths` (of each
  token's sample), `samples` and `key`, as in `dropout`.
- A caller's batch is [batch, heads, tokens, head_dim].
- A caller's packed sequences are a batch of one, cut at `query_starts` and `key_starts` [sequences].

A caller may add a `mask` [batch, heads, queries, keys] of bytes or floats, `alibi_slopes` [batch, heads], and a key.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Extent, fixed
from castiron.ir.dtypes import BF16, F32, Array, DType
from castiron.ir.graph import Backward, Primitive, Result, Specs, require
from castiron.primitives.dropout import Draw, Key

LOWEST = -1e30  # Stands in for the largest score of a query that sees no key, as minus infinity would give NaN.

_Operand = TypeVar("_Operand")


class Band(NamedTuple):
    """How many keys a query sees on each side of its own. None is all. The last query's own key is the last."""

    before: int | None
    after: int | None


CAUSAL = Band(None, 0)


class _Sequence(NamedTuple):
    queries: tuple[int, slice, slice]  # Indices into [batch, heads, tokens].
    keys: tuple[int, slice, slice]
    key: Key

    @staticmethod
    def of(batch: int, queries: tuple[int, int], keys: tuple[int, int], key: Key) -> "_Sequence":
        return _Sequence((batch, slice(None), slice(*queries)), (batch, slice(None), slice(*keys)), key)


@dataclass(frozen=True)
class SelfAttention(Primitive):
    """dropout(softmax(scale q k + mask - slopes distance)) v, with products in `dtype`.

    Outputs: the result, shaped as q, and each row's log(sum(exp(scores))): [tokens, heads] or [batch, heads, tokens].
    """

    scale: float
    head_dim: int
    dtype: DType
    draw: Draw | None
    keys: Extent  # The length of the longest sequence, or more.
    band: Band = CAUSAL
    operands: tuple[str, ...] = ("q", "k", "v", "positions", "lengths", "samples", "key")

    @property
    def site(self) -> int | None:
        return self.draw.site if self.draw else None

    @property
    def adjusted(self) -> bool:
        """Whether the largest score need not be that of the largest product."""
        return self.scale <= 0 or "mask" in self.operands or "alibi_slopes" in self.operands

    def named(self, inputs: Sequence[_Operand]) -> dict[str, _Operand]:
        return dict(zip(self.operands, inputs, strict=False))

    def heads(self, shape: Sequence[Extent]) -> int:
        return fixed(shape[1]) // (self.head_dim if len(shape) == 2 else 1)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        q, k, v, *_ = inputs
        heads, kv_heads = self.heads(q.shape), self.heads(k.shape)
        grouped = k.shape == v.shape and fixed(k.shape[-1]) % self.head_dim == 0 and heads % kv_heads == 0
        require(grouped, "each key head must serve a whole group of query heads", q, k, v)
        if "positions" not in self.operands:
            return [Result(q.shape, F32), Result(q.shape[:3], F32)]
        require({each.shape[0] for each in inputs[:-1]} == {q.shape[0]}, "each token needs a place", *inputs)
        return [Result(q.shape, F32), Result((q.shape[0], heads), F32)]

    def by_head(self, values: Array, size: int = 0) -> Array:
        """A view as [batch, heads, tokens, size]."""
        if values.ndim == 2:
            return values.reshape(1, len(values), -1, size or self.head_dim).swapaxes(1, 2)
        return values[..., None] if size else values

    def sequences(self, given: Mapping[str, Array]) -> Iterator[_Sequence]:
        (batches, _, queries, _), keys = self.by_head(given["q"]).shape, self.by_head(given["k"]).shape[2]

        def callers_key(later: int) -> Key:
            return self.draw.callers_key(given["seed"], given["offset"], later=later) if self.draw else []

        if "positions" in given:
            for span in pairwise([*np.flatnonzero(given["positions"] == 0), queries]):
                key = self.draw.training_key(given["samples"][slice(*span)], given["key"]) if self.draw else []
                yield _Sequence.of(0, span, span, key)
        elif "query_starts" in given:
            cuts = pairwise([*given["query_starts"], queries]), pairwise([*given["key_starts"], keys])
            for index, (own, seen) in enumerate(zip(*cuts, strict=True)):
                yield _Sequence.of(0, own, seen, callers_key(index))
        else:
            yield from (_Sequence.of(batch, (0, queries), (0, keys), callers_key(0)) for batch in range(batches))

    def gathered(self, given: Mapping[str, Array], sequence: _Sequence) -> list[Array]:
        """Its q, k and v, each with all the heads; its scores; and the factors that dropout gives its probabilities."""
        q, batch = self.by_head(given["q"])[sequence.queries], sequence.queries[0]
        k, v = (self.by_head(given[name])[sequence.keys] for name in "kv")
        k, v = (each.repeat(len(q) // len(each), 0) for each in (k, v))
        scores, factors = q @ k.swapaxes(1, 2) * self.scale, np.ones((), np.float32)
        heads, queries, keys = scores.shape
        ahead = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
        before, after = (np.inf if each is None else each for each in self.band)
        if (mask := given.get("mask")) is not None:
            scores = np.where(mask[batch], scores, -np.inf) if mask.dtype == np.uint8 else scores + mask[batch]
        if "alibi_slopes" in given:
            scores -= given["alibi_slopes"][batch, :, None, None] * abs(ahead)
        if self.draw:
            rows = np.arange(batch * heads * queries, (batch + 1) * heads * queries).reshape(heads, queries)
            factors = self.draw.kept(rows, keys, sequence.key) * np.float32(self.draw.scale)
        return [q, k, v, np.where((-before <= ahead) & (ahead <= after), scores, -np.inf), factors]

    def compute(self, *inputs: Array) -> list[Array]:
        given, shape = self.named(inputs), inputs[0].shape
        output = np.empty(shape, np.float32)
        log_sums = np.empty((shape[0], self.heads(shape), *shape[2:3]), np.float32)
        for sequence in self.sequences(given):
            *_, values, scores, factors = self.gathered(given, sequence)
            peaks = scores.max(-1, keepdims=True, initial=LOWEST)
            totals = np.exp(scores - peaks).sum(-1, keepdims=True)
            self.by_head(output)[sequence.queries] = np.exp(scores - peaks) / np.maximum(totals, 1) * factors @ values
            with np.errstate(divide="ignore"):
                self.by_head(log_sums, 1)[sequence.queries] = peaks + np.log(totals)
        return [output, log_sums]

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        masks = [each for name, each in self.named(inputs).items() if name == "mask" and back.wants(each)]
        extra = [each for each in [back.reaching(outputs[1])] if each]
        op = SelfAttentionGradient(self, bool(extra), bool(masks))
        gradients = back.apply(op, incoming, *outputs, *inputs, *extra)
        for buffer, gradient in zip([*inputs[:3], *masks], gradients, strict=True):
            if back.wants(buffer):
                back.add(buffer, gradient)

    def rounded_inputs(self, *inputs: BufferSpec) -> Sequence[int]:
        return (0, 1, 2) if self.dtype == BF16 else ()

    def flops(self, *inputs: tuple[int, ...]) -> int:
        """For one sample in training."""
        tokens, width = inputs[0]
        return 2 * tokens * (tokens + 1) * width


@dataclass(frozen=True)
class SelfAttentionGradient(Primitive):
    """Inputs: the result's gradient, then the outputs and the inputs of `forward`. Gives the gradients of q, k and v.

    The probabilities are computed again, from the log sums.
    """

    forward: SelfAttention
    from_log_sums: bool = False  # Their gradient is the last input.
    to_mask: bool = False  # Its gradient is the last output, which must start as zeros.
    exact_inputs = (2,)

    @property
    def site(self) -> int | None:
        return self.forward.site

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        incoming, result, _, *operands = inputs
        require(incoming.shape == result.shape == self.forward.infer(*operands)[0].shape, "shapes differ", *inputs)
        given = self.forward.named(operands)
        return [Result(given[name].shape, F32) for name in ("q", "k", "v", "mask")[: 3 + self.to_mask]]

    def compute(self, *inputs: Array) -> list[Array]:
        op, (incoming, result, log_sums, *operands) = self.forward, inputs
        given = op.named(operands)
        gradients = [np.zeros(given[name].shape, np.float32) for name in ("q", "k", "v", "mask")[: 3 + self.to_mask]]
        for sequence in op.sequences(given):
            q, k, v, scores, factors = op.gathered(given, sequence)
            g, out = (op.by_head(each)[sequence.queries] for each in (incoming, result))
            probabilities = np.exp(scores - np.maximum(op.by_head(log_sums, 1)[sequence.queries], LOWEST))
            along = (g * out).sum(-1, keepdims=True)
            along -= op.by_head(inputs[-1], 1)[sequence.queries] if self.from_log_sums else 0
            d_scores = probabilities * (g @ v.swapaxes(1, 2) * factors - along)
            op.by_head(gradients[0])[sequence.queries] = d_scores @ k * op.scale
            parts = d_scores.swapaxes(1, 2) @ q * op.scale, (probabilities * factors).swapaxes(1, 2) @ g
            for gradient, part in zip(map(op.by_head, gradients[1:3]), parts, strict=True):
                gradient[sequence.keys] = np.stack(np.split(part, gradient.shape[1])).sum(1)
            if self.to_mask:
                gradients[3][sequence.queries] = d_scores
        return gradients

    def rounded_inputs(self, *inputs: BufferSpec) -> Sequence[int]:
        return (0, 1, 3, 4, 5) if self.forward.dtype == BF16 else ()

    def flops(self, *inputs: tuple[int, ...]) -> int:
        return 5 * self.forward.flops(*inputs) // 2
