"""Matches a checkpoint's tensors with a model's weights, and moves them into the arena."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from castiron.backends import ROW_MULTIPLE
from castiron.checkpoints import StoredTensor
from castiron.errors import CastironError
from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dims import concrete, round_up
from castiron.ir.dtypes import Array
from castiron.models.family import Family, Source
from castiron.passes.plan import Plan
from castiron.runtime.program import Program

_SLICE_VALUES = 8 << 20  # Bounds how much of a file is resident at once.
_FLOATS = ("f32", "bf16", "f16")

Rows = Callable[[slice], Array]  # Gives some rows of a weight, in any float type.


@dataclass(frozen=True)
class StoredWeight:
    tensor: StoredTensor
    source: Source

    def __call__(self, rows: slice) -> Array:
        values = self.tensor.map()  # Mapped anew each time, so that its pages go with the result.
        values = values.T if self.source.transposed else values
        length = len(values) // self.source.parts
        return values[self.source.part * length :][:length][rows]


class Checkpoint:
    """A checkpoint's tensors, by the names that a family's sources use."""

    def __init__(self, family: Family, tensors: Mapping[str, StoredTensor]) -> None:
        self._family = family
        self._tensors = {name.removeprefix(family.prefix): tensor for name, tensor in tensors.items()}
        if len(self._tensors) < len(tensors):
            raise CastironError(f"The checkpoint holds a tensor twice, with and without the prefix {family.prefix!r}.")

    def settle_head(self, tied: bool) -> bool:
        """Whether the head shares the embedding. A tied checkpoint may hold either or both; two that differ are
        kept apart, as transformers keeps them."""
        embedding, head = (self._family.sources[name].name for name in ("token_embedding", "lm_head"))
        if not tied or head not in self._tensors:
            return tied
        first, second = self._tensors.get(embedding, self._tensors[head]), self._tensors[head]
        alike = (first.shape, first.dtype) == (second.shape, second.dtype) and len(first.shape) == 2
        if not alike or not all(np.array_equal(first.map()[rows], second.map()[rows]) for rows in _slices(first.shape)):
            return False
        self._tensors[embedding] = self._tensors.pop(head)
        return True

    def match(self, specs: Iterable[BufferSpec]) -> dict[str, StoredWeight]:
        """Checks every shape, so that no size from a file reaches a kernel unless the config agrees."""
        found = {}
        unused = dict(self._tensors)
        for spec in specs:
            source = self._family.sources.get(spec.short_name)
            if source is None or spec.alias_of:
                continue
            name = source.name.format(spec.layer)
            unused.pop(name, None)
            if tensor := self._tensors.get(name):
                _check(tensor, spec, source)
                found[spec.name] = StoredWeight(tensor, source)
            elif not spec.optional:
                raise CastironError(
                    f"The checkpoint lacks the tensor {name}, which config.json calls for. "
                    "Check that both come from the same model."
                )
        if strays := [each.name for name, each in unused.items() if not re.fullmatch(self._family.leftovers, name)]:
            raise CastironError(
                f"The checkpoint holds {strays[0]}{f' and {len(strays) - 1} more' * (len(strays) > 1)}, which the "
                "model in config.json never reads. Check that both come from the same model."
            )
        return found


def _check(tensor: StoredTensor, spec: BufferSpec, source: Source) -> None:
    outputs, *inputs = concrete(spec.shape, {})
    expected = (outputs * source.parts, *inputs)[:: -1 if source.transposed else 1]
    if tensor.shape != expected:
        raise CastironError(
            f"Tensor {tensor.name} has shape {list(tensor.shape)}, and config.json calls for {list(expected)}. "
            "Check that both come from the same model."
        )
    if tensor.dtype not in _FLOATS:
        raise CastironError(f"Tensor {tensor.name} is stored as {tensor.dtype}. Use an f32, bf16 or f16 checkpoint.")


def _slices(shape: tuple[int, ...]) -> Iterator[slice]:
    step = round_up(max(_SLICE_VALUES // max(shape[-1], 1), 1), ROW_MULTIPLE) if len(shape) > 1 else shape[0]
    return (slice(first, min(first + step, shape[0])) for first in range(0, shape[0], step))


def random_weights(plan: Plan) -> dict[str, Rows]:
    """Stand-ins for timing: matrices of a usual scale, and vectors near one."""
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32) * np.float32(0.02)

    def draw(shape: tuple[int, ...], rows: slice) -> Array:
        values = np.resize(noise[: math.prod(shape)], (rows.stop - rows.start, *shape[1:]))
        return values if len(shape) > 1 else 1 + values

    return {name: partial(draw, placement.shape) for name, placement in plan.buffers.items()}


def load_weights(program: Program, sources: Mapping[str, Rows]) -> None:
    for name, placement in program.compiled.plan.buffers.items():
        if placement.spec.role is Role.WEIGHT and placement.alias_of is None and placement.offset is not None:
            for rows in _slices(placement.shape):
                program.arena.probe(placement.offset + placement.bytes * rows.stop // placement.shape[0] - 1)
                program.executable.store(name, sources[name](rows), rows.start)
    program.arena.prefer_huge_pages()
