"""Causal attention within packed samples, with dropout and a gradient. It has no cache.

Samples lie end to end on the token axis. The "places" are `positions`, `lengths` (of each token's sample),
`samples` and `key`, as in `dropout`. A sample's mask has the shape [heads, length, length].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Extent, fixed
from castiron.ir.dtypes import BF16, F32, Array, DType
from castiron.ir.graph import Backward, Primitive, Result, Specs, require
from castiron.primitives.dropout import Draw, unpack_bits


@dataclass(frozen=True)
class SelfAttention(Primitive):
    """dropout(softmax(scale q k)) v, with products in `dtype`.

    Inputs: q [tokens, heads * head_dim], k and v [tokens, kv_heads * head_dim], and the places.
    Outputs: the result, shaped as q, and each row's log(sum(exp(scores))) as [tokens, heads].
    """

    scale: float
    head_dim: int
    dtype: DType
    draw: Draw | None
    keys: Extent  # The length of the longest sample, or more.

    @property
    def site(self) -> int | None:
        return self.draw.site if self.draw else None

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        q, k, v, positions, lengths, samples, _ = inputs
        width, kv_width = fixed(q.shape[1]), fixed(k.shape[1])
        grouped = k.shape == v.shape and kv_width % self.head_dim == 0 and width % kv_width == 0
        placed = {each.shape[0] for each in (k, positions, lengths, samples)} == {q.shape[0]}
        require(grouped and placed, "each key head must serve a whole group of query heads", *inputs)
        return [Result(q.shape, F32), Result((q.shape[0], width // self.head_dim), F32)]

    def by_head(self, rows: Array, heads: int) -> Array:
        """[length, some heads * head_dim] as [heads, length, head_dim]."""
        split = rows.reshape(len(rows), -1, self.head_dim).swapaxes(0, 1)
        return split.repeat(heads // len(split), 0)

    def each_sample(self, q: Array, k: Array, *places: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Its tokens, its scores [heads, length, length], and the factors that dropout gives the probabilities."""
        positions, lengths, samples, key = places
        heads = q.shape[1] // self.head_dim
        for start in np.flatnonzero(positions == 0):
            length = int(lengths[start])
            tokens, factors = slice(start, start + length), np.ones((), np.float32)
            scores = self.by_head(q[tokens], heads) @ self.by_head(k[tokens], heads).swapaxes(1, 2) * self.scale
            if self.draw:
                rows = np.arange(heads * length).reshape(heads, length)
                kept = unpack_bits(self.draw.words(rows, length, samples[tokens], key), length)
                factors = kept * np.float32(self.draw.scale)
            yield tokens, np.where(np.tri(length, dtype=bool), scores, -np.inf), factors

    def compute(self, *inputs: Array) -> list[Array]:
        q, k, v, *places = inputs
        output, log_sums = np.empty_like(q), np.empty((len(q), q.shape[1] // self.head_dim), np.float32)
        for tokens, scores, factors in self.each_sample(q, k, *places):
            peaks = scores.max(-1, keepdims=True)
            logs = peaks + np.log(np.exp(scores - peaks).sum(-1, keepdims=True))
            mixed = np.exp(scores - logs) * factors @ self.by_head(v[tokens], len(scores))
            output[tokens], log_sums[tokens] = np.hstack(list(mixed)), logs[..., 0].T
        return [output, log_sums]

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        gradients = back.apply(SelfAttentionGradient(self), incoming, *outputs, *inputs)
        for buffer, gradient in zip(inputs, gradients, strict=False):
            if back.wants(buffer):
                back.add(buffer, gradient)

    def rounded_inputs(self, *inputs: BufferSpec) -> Sequence[int]:
        return (0, 1, 2) if self.dtype == BF16 else ()

    def flops(self, *inputs: tuple[int, ...]) -> int:
        """For one sample."""
        tokens, width = inputs[0]
        return 2 * tokens * (tokens + 1) * width


@dataclass(frozen=True)
class SelfAttentionGradient(Primitive):
    """Inputs: the result's gradient, then the outputs and the inputs of `forward`. Gives the gradients of q, k and v.

    The probabilities are computed again, from the log sums.
    """

    forward: SelfAttention
    exact_inputs = (2,)

    @property
    def site(self) -> int | None:
        return self.forward.site

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        incoming, result, _, *operands = inputs
        require(incoming.shape == result.shape == self.forward.infer(*operands)[0].shape, "shapes differ", *inputs)
        return [Result(each.shape, F32) for each in operands[:3]]

    def compute(self, *inputs: Array) -> list[Array]:
        incoming, result, log_sums, q, k, v, *places = inputs
        op, gradients = self.forward, [np.empty_like(each) for each in (q, k, v)]
        for tokens, scores, factors in op.each_sample(q, k, *places):
            g, out, queries, keys, values = (op.by_head(x[tokens], len(scores)) for x in (incoming, result, q, k, v))
            probabilities = np.exp(scores - log_sums[tokens].T[..., None])
            d_scores = (
                probabilities * (g @ values.swapaxes(1, 2) * factors - (g * out).sum(-1, keepdims=True)) * op.scale
            )
            parts = d_scores @ keys, d_scores.swapaxes(1, 2) @ queries, (probabilities * factors).swapaxes(1, 2) @ g
            for gradient, part in zip(gradients, parts, strict=True):
                groups = part.reshape(gradient.shape[1] // op.head_dim, -1, *part.shape[1:])
                gradient[tokens] = np.hstack(list(groups.sum(1)))
        return gradients

    def rounded_inputs(self, *inputs: BufferSpec) -> Sequence[int]:
        return (0, 1, 3, 4, 5) if self.forward.dtype == BF16 else ()

    def flops(self, *inputs: tuple[int, ...]) -> int:
        return 5 * self.forward.flops(*inputs) // 2
