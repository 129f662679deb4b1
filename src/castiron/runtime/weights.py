"""Matches a checkpoint's tensors with a model's weights, and moves them into the arena."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from castiron import formats
from castiron.backends import ROW_MULTIPLE
from castiron.checkpoints import StoredTensor
from castiron.errors import CastironError
from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dims import concrete, round_up
from castiron.ir.dtypes import Array
from castiron.models.buffers import CONTEXT
from castiron.models.config import Config
from castiron.models.naming import Naming, Source
from castiron.runtime.program import Program

_SLICE_VALUES = 8 << 20  # Bounds how much of a file is resident at once.

Rows = Callable[[slice], Array]  # Gives some rows of a weight, in any format.


@dataclass(frozen=True)
class StoredWeight:
    tensor: StoredTensor
    source: Source

    def __call__(self, rows: slice) -> Array:
        """The file is mapped anew each time, so its pages go with the result."""
        values = self.source.select(self.tensor.map())[self.source.stored_rows(rows)]
        return formats.decode(values) - np.float32(self.source.added) if self.source.added else values


class Checkpoint:
    """A checkpoint's tensors, by the names that a family's sources use."""

    def __init__(self, naming: Naming, tensors: Mapping[str, StoredTensor], config_file: str = "config.json") -> None:
        self._naming, self._config_file = naming, config_file
        self._tensors = {
            re.sub(f"^{naming.wrapper}", "", name).removeprefix(naming.prefix): tensor
            for name, tensor in tensors.items()
        }
        if len(self._tensors) < len(tensors):
            raise CastironError(f"The checkpoint holds a tensor twice, with and without the prefix {naming.prefix!r}.")

    def settle_head(self, tied: bool) -> bool:
        """Whether the head shares the embedding. A tied checkpoint may hold either or both; two that differ are
        kept apart, as transformers keeps them."""
        embedding, head = (self._naming.sources[name].name for name in ("token_embedding", "lm_head"))
        if not tied or head not in self._tensors:
            return tied
        first, second = self._tensors.get(embedding, self._tensors[head]), self._tensors[head]
        alike = (first.shape, first.dtype) == (second.shape, second.dtype) and len(first.shape) == 2
        if not alike or not all(
            np.array_equal(first.map()[rows], second.map()[rows]) for rows in row_slices(first.shape)
        ):
            return False
        self._tensors[embedding] = self._tensors.pop(head)
        return True

    def match(self, specs: Iterable[BufferSpec]) -> dict[str, StoredWeight]:
        """Checks every shape, so that no size from a file reaches a kernel unless the config agrees."""
        found = {}
        unused = dict(self._tensors)
        for spec in specs:
            source = self._naming.sources.get(spec.short_name)
            if source is None or spec.alias_of:
                continue
            name = source.name.format(spec.layer)
            unused.pop(name, None)
            if tensor := self._tensors.get(name):
                _check(tensor, spec, source, self._config_file)
                found[spec.name] = StoredWeight(tensor, source)
            elif not spec.optional:
                raise CastironError(
                    f"The checkpoint lacks the tensor {name}, which {self._config_file} calls for. "
                    "Check that both come from the same model."
                )
        if strays := [each.name for name, each in unused.items() if not re.fullmatch(self._naming.leftovers, name)]:
            raise CastironError(
                f"The checkpoint holds {strays[0]}{f' and {len(strays) - 1} more' * (len(strays) > 1)}, which the "
                f"model in {self._config_file} never reads. Check that both come from the same model."
            )
        return found


def _check(tensor: StoredTensor, spec: BufferSpec, source: Source, config_file: str) -> None:
    expected = source.tensor_shape(spec)
    if tensor.shape != expected:
        raise CastironError(
            f"Tensor {tensor.name} has shape {list(tensor.shape)}, and {config_file} calls for {list(expected)}. "
            "Check that both come from the same model."
        )
    tensor.format()


def row_slices(shape: tuple[int, ...]) -> Iterator[slice]:
    step = round_up(max(_SLICE_VALUES // max(shape[-1], 1), 1), ROW_MULTIPLE) if len(shape) > 1 else shape[0]
    return (slice(first, min(first + step, shape[0])) for first in range(0, shape[0], step))


def random_weight(config: Config, seed: int, spec: BufferSpec, rows: slice) -> Array:
    """As a model starts its training, and as PEFT starts an adapter."""
    shape = (rows.stop - rows.start, *concrete(spec.shape[1:], {}))
    random = np.random.default_rng([seed % 2**64, rows.start, *spec.name.encode()])
    if spec.name.endswith("_lora_a"):
        return (2 * random.random(shape, np.float32) - 1) * np.float32(shape[1] ** -0.5)
    if len(shape) == 1 or spec.name.endswith("_lora_b"):
        return np.full(shape, spec.name.endswith("_gamma") and not config.gains_above_one, np.float32)
    return random.standard_normal(shape, np.float32) * np.float32(config.initial_deviation(spec.short_name))


def fill(program: Program, name: str, source: Rows) -> None:
    placement = program.compiled.plan.buffers[name]
    for rows in row_slices(placement.shape):
        program.arena.expect((placement.offset or 0) + placement.bytes * rows.stop // placement.shape[0] - 1)
        values = source(rows)
        stays = formats.dtype_of(values).block == 1 or formats.dtype_of(values) == placement.spec.dtype
        program.executable.store(name, values if stays else formats.decode(values), rows.start)


def weight_sources(program: Program, config: Config, stored: Mapping[str, Rows], seed: int = 0) -> dict[str, Rows]:
    """For each of the program's weights. Those that are not stored start at random."""
    rotations = {"rope_table": config.rotation, "local_rope_table": config.local_rotation}
    context = program.compiled.bounds[CONTEXT]
    given: dict[str, Rows] = {
        **stored,
        **{name: partial(each.table, context) for name, each in rotations.items() if each},
    }
    return {
        name: given.get(name) or partial(random_weight, config, seed, spec)
        for name, spec in program.compiled.schedule.graph.buffers.items()
        if spec.role is Role.WEIGHT and spec.alias_of is None
    }


def load_weights(program: Program, config: Config, stored: Mapping[str, Rows], seed: int = 0) -> None:
    for name, source in weight_sources(program, config, stored, seed).items():
        fill(program, name, source)
    program.arena.expect(None)
