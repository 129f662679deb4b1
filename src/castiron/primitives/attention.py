"""Causal attention over a paged cache.

Tokens of any number of sequences share one flat axis. Three inputs, the "places", say where each belongs:
`positions` [tokens] within its sequence, `seats` [tokens], the sequence's row in `page_table` [seats, pages].
A sequence's tokens in one step are adjacent and consecutive. A cache is [kv_heads, slots, head_dim].
"""

from dataclasses import dataclass

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Extent, fixed
from castiron.ir.dtypes import F32, I32, Array
from castiron.ir.graph import Pattern, Primitive, Result, require
from castiron.primitives.self_attention import CAUSAL, Band

PAGE_TOKENS = 64


def _slots(page_table: Array, seats: Array, positions: Array) -> Array:
    slots: Array = page_table[seats, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    return slots


def _require_places(rows: BufferSpec, positions: BufferSpec, seats: BufferSpec, page_table: BufferSpec) -> None:
    fits = positions.shape == seats.shape == rows.shape[:1] and len(page_table.shape) == 2
    indices = positions.dtype == seats.dtype == page_table.dtype == I32
    require(fits and indices, "each token needs a position and a seat", rows, positions, seats, page_table)


@dataclass(frozen=True)
class CacheWrite(Primitive):
    """Inputs: values [tokens, kv_heads * head_dim], the cache, and the places."""

    pattern = Pattern.SCATTER
    updates = (1,)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        values, cache, *places = inputs
        _require_places(values, *places)
        require(values.shape[1] == cache.shape[0] * cache.shape[2], "values must fill every head", values, cache)
        return [Result(cache.shape, cache.dtype)]

    def compute(self, *inputs: Array) -> list[Array]:
        values, cache, positions, seats, page_table = inputs
        heads, _, head_dim = cache.shape
        cache[:, _slots(page_table, seats, positions)] = values.reshape(-1, heads, head_dim).swapaxes(0, 1)
        return [cache]


@dataclass(frozen=True)
class Attention(Primitive):
    """softmax(scale q k) v over each token's own sequence, up to its own position and as far back as `band` allows.

    Inputs: q [tokens, heads * head_dim], the key cache, the value cache, the places, and `first_rows` [sequences],
    where each sequence starts on the token axis.
    Outputs: the result, shaped as q; scores and probabilities [heads, tokens, keys], which exist only if read.
    """

    scale: float
    keys: Extent  # The length of the longest sequence, or more.
    band: Band = CAUSAL

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        q, keys, values, *places, _ = inputs
        _require_places(q, *places)
        heads, spare = divmod(fixed(q.shape[1]), fixed(keys.shape[2]))
        grouped = spare == 0 and heads % fixed(keys.shape[0]) == 0
        alike = (keys.shape, keys.dtype) == (values.shape, values.dtype)
        require(grouped and alike, "each key head must serve a whole group of query heads", q, keys, values)
        per_key = Result((heads, q.shape[0], self.keys), F32)
        return [Result(q.shape, F32), per_key, per_key]

    def compute(self, *inputs: Array) -> list[Array]:
        q, keys, values, positions, seats, page_table, first_rows = inputs
        kv_heads, _, head_dim = keys.shape
        tokens, heads = len(q), q.shape[1] // head_dim
        queries = q.reshape(tokens, kv_heads, -1, head_dim).transpose(1, 2, 0, 3)  # [kv_heads, group, tokens, dim]
        output = np.empty_like(queries)
        scores = np.full((*queries.shape[:3], positions.max() + 1), -np.inf, np.float32)
        probabilities = np.zeros_like(scores)
        for rows in np.split(np.arange(tokens), first_rows[1:]):
            seat, seen = seats[rows[0]], np.arange(positions[rows].max() + 1)
            slots, block = _slots(page_table, seat, seen), np.s_[:, :, rows[0] : rows[-1] + 1, : len(seen)]
            products = queries[:, :, rows] @ keys[:, None, slots].swapaxes(2, 3) * self.scale
            distances, reach = positions[rows, None] - seen, len(seen) if self.band.before is None else self.band.before
            scores[block] = np.where((distances >= 0) & (distances <= reach), products, -np.inf)
            weights = np.exp(scores[block] - scores[block].max(-1, keepdims=True))
            probabilities[block] = weights / weights.sum(-1, keepdims=True)
            output[:, :, rows] = probabilities[block] @ values[:, None, slots]
        by_head = (each.reshape(heads, tokens, -1) for each in (scores, probabilities))
        return [output.transpose(2, 0, 1, 3).reshape(q.shape), *by_head]

    def flops(self, *inputs: tuple[int, ...]) -> int:
        """For one sequence that starts in this step."""
        tokens, width = inputs[0]
        return 2 * tokens * (tokens + 1) * width
