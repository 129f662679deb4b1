"""The trained weights, their gradients and their optimiser state, as a checkpoint names and shapes them."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from castiron.checkpoints import StoredTensor
from castiron.checkpoints.writing import PendingTensor
from castiron.errors import CastironError
from castiron.ir.buffers import BufferSpec
from castiron.ir.dtypes import Array
from castiron.runtime.program import Program
from castiron.runtime.weights import StoredWeight, fill
from castiron.train.blueprint import TrainingBlueprint


class TrainedTensors:
    """A `suffix` picks the buffers that stand beside the weights, such as ".grad"."""

    def __init__(self, blueprint: TrainingBlueprint, program: Program) -> None:
        self._program, self._sources = program, blueprint.naming.sources
        self._parts: dict[str, list[BufferSpec]] = {}
        for spec in blueprint.trained:
            stored = blueprint.stored.get(spec.name)
            name = blueprint.naming.tensor(spec)
            if stored and stored.tensor.name == name.removeprefix(blueprint.naming.prefix):
                name = stored.tensor.name
            self._parts.setdefault(name, []).append(spec)

    def _shape(self, name: str) -> tuple[int, ...]:
        first = self._parts[name][0]
        return self._sources[first.short_name].tensor_shape(first)

    def _assemble(self, name: str, suffix: str) -> Array:
        parts = self._parts[name]
        if len(parts) == 1:
            view = self._program.read(parts[0].name + suffix)
            return view.T if self._sources[parts[0].short_name].transposed else view
        tensor = np.empty(self._shape(name), np.float32)
        for spec in parts:
            self._sources[spec.short_name].select(tensor)[...] = self._program.read(spec.name + suffix)
        return tensor

    def copies(self, suffix: str = "") -> dict[str, Array]:
        return {name: np.array(self._assemble(name, suffix), order="C") for name in self._parts}

    def pending(self, suffix: str = "") -> dict[str, PendingTensor]:
        """For writing, with the suffix on each name."""
        return {
            name + suffix: PendingTensor(self._shape(name), partial(self._assemble, name, suffix))
            for name in self._parts
        }

    def restore(self, tensors: Mapping[str, StoredTensor], suffix: str) -> None:
        for name, parts in self._parts.items():
            tensor = tensors.get(name + suffix)
            if tensor is None or tensor.shape != self._shape(name):
                raise CastironError(f"The saved state has no {name}{suffix} that fits the model, so it cannot resume.")
            for spec in parts:
                fill(self._program, spec.name + suffix, StoredWeight(tensor, self._sources[spec.short_name]))
