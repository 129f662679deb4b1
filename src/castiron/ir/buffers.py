"""`BufferSpec`, the single description of memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from castiron.ir.dims import Shape, Sizes, concrete, round_up, substitute
from castiron.ir.dtypes import F32, Array, DType


class Scope(StrEnum):
    GLOBAL = "global"
    LAYER = "layer"  # One for each layer, named `layers.<index>.<name>`.


class Role(StrEnum):
    INPUT = "input"  # The host writes it before a step.
    OUTPUT = "output"  # The host reads it after a step.
    ACTIVATION = "activation"
    WEIGHT = "weight"
    SCRATCH = "scratch"  # Lives within one kernel.
    GRAD = "grad"
    STATE = "state"  # Kernels update it, and it outlives the step.

    @property
    def transient(self) -> bool:
        """Whether such a buffer needs its bytes only from its first use to its last."""
        return self in (Role.ACTIVATION, Role.SCRATCH)


class Mode(StrEnum):
    GENERATE = "generate"
    TRAIN = "train"


Condition = Callable[[Any, Mode], bool]  # Of a model's config and the mode.


class Panels(NamedTuple):
    """A layout of the last two axes that puts neighbouring rows in neighbouring vector lanes.

    Each `rows` rows form a panel, which holds `run` values of its first row, then of its second and so on, before
    it moves on to the next `run` columns. Both axes are padded to whole multiples. In a block format, `run` is whole
    blocks, and the panel holds their first fields, then their second and so on.
    """

    rows: int
    run: int

    def __repr__(self) -> str:
        return f"panels({self.rows}, {self.run})"

    def position(self, row: Any, column: Any, columns: Any) -> Any:
        """How many values precede (row, column), where `columns` is the padded length of a row."""
        panel = row // self.rows * self.rows * columns
        return panel + column // self.run * (self.rows * self.run) + row % self.rows * self.run + column % self.run


class Borrowed(NamedTuple):
    """How a buffer lies in the caller's memory. One with no axes is a number, passed in place of its address."""

    strides: Shape  # In values.
    alignment: int = 1  # What its address is known to be a multiple of, up to 16.


class BufferSpec(NamedTuple):
    name: str
    role: Role
    shape: Shape
    dtype: DType = F32
    scope: Scope = Scope.GLOBAL
    optional: bool = False  # A checkpoint may lack it.
    alias_of: str | None = None  # Shares that buffer's bytes.
    condition: Condition | None = None  # Exists only where this holds.
    layout: Panels | None = None  # Set by the back end. None is row-major.
    borrowed: Borrowed | None = None  # Then it has no place in the arena.

    @property
    def layer(self) -> int | None:
        return int(self.name.split(".")[1]) if self.scope is Scope.LAYER else None

    @property
    def short_name(self) -> str:
        return self.name.split(".", 2)[2] if self.scope is Scope.LAYER else self.name

    def nbytes(self, sizes: Sizes) -> int:
        shape = concrete(self.shape, sizes)
        if self.layout:
            shape = (*shape[:-2], round_up(shape[-2], self.layout.rows), round_up(shape[-1], self.layout.run))
        return self.dtype.nbytes(math.prod(shape))

    def view(self, memory: Array, offset: int, sizes: Sizes) -> Array:
        """This buffer, which must be row-major, as an array over the arena's bytes."""
        *outer, width = concrete(self.shape, sizes)
        items = memory[offset : offset + self.nbytes(sizes)].view(self.dtype.item)
        return items.reshape(*outer, width // self.dtype.block)


def full_name(name: str, layer: int | None) -> str:
    return name if layer is None else f"layers.{layer}.{name}"


def instantiate(specs: Iterable[BufferSpec], config: Any, mode: Mode, sizes: Sizes, layers: int) -> list[BufferSpec]:
    """The buffers that declarations stand for: conditions decided, `sizes` put in, and one copy for each layer."""
    chosen = [
        spec._replace(shape=tuple(substitute(extent, sizes) for extent in spec.shape))
        for spec in specs
        if spec.condition is None or spec.condition(config, mode)
    ]
    per_layer = {spec.name: spec for spec in chosen if spec.scope is Scope.LAYER}
    return [spec for spec in chosen if spec.scope is Scope.GLOBAL] + [
        spec._replace(
            name=full_name(name, layer),
            alias_of=full_name(spec.alias_of, layer) if spec.alias_of in per_layer else spec.alias_of,
        )
        for layer in range(layers)
        for name, spec in per_layer.items()
    ]
