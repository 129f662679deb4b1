"""Attention over a batch, or over packed sequences."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from castiron.errors import CastironError, require_integer, require_number
from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Dim, fixed
from castiron.ir.dtypes import F32
from castiron.ir.graph import Graph
from castiron.ir.philox import KEEP_ALL
from castiron.ops.library import Data, Library, library_of, present
from castiron.ops.masks import random_values
from castiron.ops.recipe import FLOAT_NAMES, MOST_ROWS, Lying, Operand, Use, key_uses
from castiron.ops.seeds import resolve_key, threshold_of
from castiron.primitives import Band, Draw, SelfAttention

_BATCH, _QUERIES, _KEYS, _SEQUENCES = map(Dim, ("batch", "queries", "keys", "sequences"))
_LARGEST_HEAD = 256
_ARRAYS = "q", "k", "v", "mask", "alibi_slopes"
_STARTS = "query_starts", "key_starts"


class Attention(NamedTuple):
    scale: float | None
    before: int | None
    after: int | None
    threshold: int
    shows_log_sums: bool
    tokens_outside: bool  # In memory, as they are in q, so that merging the heads of the result needs no copy.

    @property
    def results(self) -> tuple[str, ...]:
        return ("result", "log_sums") if self.shows_log_sums else ("result",)

    def check(self, operands: Mapping[str, Operand]) -> dict[str, Use]:
        q, k, v = (operands[name] for name in "qkv")
        q.require(len(q.shape) == 4 and q.shape[1] > 0, "be [batch, heads, tokens, head_dim]")
        batch, heads, queries, size = q.shape
        q.require(0 < size <= _LARGEST_HEAD, f"have a head_dim from 1 to {_LARGEST_HEAD}")
        k.require(
            len(k.shape) == 4 and k.shape[0] == batch and k.shape[3] == size, f"be [{batch}, heads, tokens, {size}]"
        )
        k.require(k.shape[1] > 0 and heads % k.shape[1] == 0, f"have heads that divide the {heads} of q")
        v.require(v.shape == k.shape, "be shaped as k")
        uses, order = {}, (0, 2, 1, 3) if self.tokens_outside else ()
        for each, tokens in ((q, _QUERIES), (k, _KEYS), (v, _KEYS)):
            each.require(math.prod(each.shape[:3]) < MOST_ROWS, f"have fewer than {MOST_ROWS:,} rows")
            axes, dtype = (
                (_BATCH, int(each.shape[1]), tokens, int(size)),
                each.typed(FLOAT_NAMES if each is q else [q.dtype]),
            )
            uses[each.name] = Use(each.shape, axes, dtype, Lying.BY_ROWS, order=order)
        rows = uses["q"].axes[:3]
        if mask := operands.get("mask"):
            mask.require_broadcast(shape := (batch, heads, queries, k.shape[2]))
            uses["mask"] = Use(shape, (*rows, _KEYS), mask.typed(["bool", *FLOAT_NAMES]))
        if slopes := operands.get("alibi_slopes"):
            slopes.require(slopes.shape in ((heads,), (batch, heads)), f"be [{heads}] or [{batch}, {heads}]")
            uses[slopes.name] = Use((batch, heads), rows[:2], slopes.typed(["float32"]))
        for name in (each for each in _STARTS if each in operands):
            starts, first = operands[name]._replace(name="seq_starts"), operands[_STARTS[0]]
            starts.require(batch == 1 and not mask, "come with a batch of 1 and no mask")
            starts.require(len(starts.shape) == 1 and starts.shape[0] > 0, "list where each sequence starts")
            starts.require(starts.shape == first.shape, "give the keys as many sequences as the queries")
            uses[name] = Use(starts.shape, (_SEQUENCES,), starts.typed(["int32", "int64"]), Lying.BY_ROWS)
        results = zip(self.results, (uses["q"], Use(q.shape[:3], rows, F32)), strict=False)
        return uses | key_uses(operands) | dict(results)

    def trace(self, graph: Graph, given: Mapping[str, BufferSpec]) -> list[BufferSpec]:
        draw, size = Draw(self.threshold) if self.threshold < KEEP_ALL else None, fixed(given["q"].shape[3])
        names = [*_ARRAYS, *_STARTS, *(("seed", "offset") if draw else ())]
        operands, scale = (
            tuple(name for name in names if name in given),
            size**-0.5 if self.scale is None else self.scale,
        )
        op = SelfAttention(scale, size, given["q"].dtype, draw, 0, Band(self.before, self.after), operands)
        return graph.apply(op, map(given.__getitem__, operands), ["mixed", "logs"])


def attention(
    q: Data,
    k: Data,
    v: Data,
    causal: bool = False,
    window: Any = None,
    mask: Data = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: Any = None,
    offset: Any = None,
    alibi_slopes: Data = None,
    seq_starts: Any = None,
    return_lse: bool = False,
    return_randvals: bool = False,
) -> Any:
    """dropout(softmax(scale q k + mask)) v, on [batch, heads, tokens, head_dim]. See docs/ops.md.

    The last query stands at the last key. PyTorch's `is_causal` puts the first at the first.
    """
    library = library_of("q", q)
    if k is None or v is None:
        raise CastironError("k and v must both be given.")
    if isinstance(causal, library.kind):
        raise CastironError("causal must be True or False. Pass a mask by its name.")
    inputs, (before, after) = present(library, _ARRAYS, (q, k, v, mask, alibi_slopes)), _band(window)
    scale = None if scale is None else require_number("scale", scale, -3e38, 3e38)
    strides = library.strides(q)
    outside = len(strides) == 4 and bool(strides[1] < strides[2])
    recipe = Attention(
        scale, before, 0 if causal else after, threshold_of("dropout_p", dropout_p), bool(return_lse), outside
    )
    if seq_starts is not None:
        inputs |= _starts(library, seq_starts, q, k)
    draws, sequences = recipe.threshold < KEEP_ALL or return_randvals, len(inputs.get(_STARTS[0], [0]))
    tensors, numbers = resolve_key(library, q.device, seed, offset, sequences) if draws else ({}, [])
    result, *extras = library.apply(recipe, inputs | tensors, numbers, {})
    if return_randvals:
        extras.append(
            _random_values(library, inputs, tensors.get("seed", numbers[0]), tensors.get("offset", numbers[1]))
        )
    return (result, *extras) if extras else result


def _band(window: Any) -> Sequence[int | None]:
    if window is None:
        return None, None
    if isinstance(window, tuple | list) and len(window) == 2:
        sides = [None if each is None else require_integer("window", each, 0) for each in window]
    else:
        sides = [require_integer("window", window, 1) - 1] * 2
    return [None if each is None or each >= MOST_ROWS else each for each in sides]


def _starts(library: Library, seq_starts: Any, q: Data, k: Data) -> dict[str, Data]:
    listed = isinstance(seq_starts, tuple | list) and len(seq_starts) == 2
    paired = getattr(seq_starts, "ndim", 0) == 2 or (
        listed and (isinstance(seq_starts[0], Sequence) or getattr(seq_starts[0], "ndim", 0))
    )
    if paired and len(seq_starts) != 2:
        raise CastironError(f"seq_starts must be one list or a pair of them, not {len(seq_starts)}.")
    pair = (seq_starts[0], seq_starts[1]) if paired else (seq_starts, seq_starts)
    if q.ndim == k.ndim == 4 and not paired and q.shape[2] != k.shape[2]:
        raise CastironError("seq_starts must be a pair, the queries' and the keys', as q and k differ in their tokens.")
    for starts, array in zip(pair, (q, k), strict=True):
        if (seen := library.peek(starts)) is not None and array.ndim == 4:
            _spans(seen, array.shape[2])
    return {name: library.integers(starts, q) for name, starts in zip(_STARTS, pair, strict=True)}


def _spans(starts: Any, tokens: int) -> list[tuple[int, int]]:
    whole = isinstance(starts, list) and all(type(each) is int for each in starts)
    if not whole or starts[:1] != [0] or any(start > end for start, end in pairwise([*starts, tokens])):
        raise CastironError(
            f"seq_starts must be whole numbers that rise from 0 to at most {tokens}, not {starts!s:.60}."
        )
    return list(pairwise([*starts, tokens]))


def _random_values(library: Library, inputs: Mapping[str, Data], seed: Any, offset: Any) -> Data:
    shape, device = (*inputs["q"].shape[:3], inputs["k"].shape[2]), inputs["q"].device
    if _STARTS[0] not in inputs:
        return random_values(library, shape, device, seed, offset)
    values = library.new(shape, "uint16", device)
    values[...] = 0
    cuts = (_spans(inputs[name].tolist(), end) for name, end in zip(_STARTS, shape[2:], strict=True))
    for index, ((top, bottom), (left, right)) in enumerate(zip(*cuts, strict=True)):
        part = random_values(library, (shape[1], bottom - top, right - left), device, seed, offset + index)
        values[0, :, top:bottom, left:right] = part
    return values
