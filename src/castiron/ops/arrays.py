"""The operations on NumPy's arrays."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from castiron.ops.calls import Job, execute
from castiron.ops.library import Data, Facts, Key
from castiron.ops.recipe import Recipe
from castiron.ops.seeds import GENERATOR


class _NumPy:
    kind: type[Any] = np.ndarray

    def apply(
        self, recipe: Recipe, inputs: dict[str, Data], numbers: Sequence[int], outs: Mapping[str, Data]
    ) -> list[Data]:
        made = iter(execute(self, Job(recipe, (*inputs, *outs)), [*inputs.values(), *outs.values()], numbers))
        return [outs[name] if name in outs else next(made) for name in recipe.results]

    def fingerprint(self, array: Data) -> Hashable:
        return array.shape, array.strides, array.dtype, array.flags.writeable

    def facts(self, array: Data) -> Facts:
        plain = array.dtype.isnative and array.flags.aligned and array.itemsize
        strides = tuple(each // array.itemsize for each in array.strides) if plain else None
        return Facts(array.shape, strides, array.dtype.name, "cpu", array.flags.writeable)

    def strides(self, array: Data) -> Sequence[int]:
        strides: Sequence[int] = array.strides
        return strides

    def address(self, array: Data) -> int:
        address: int = array.ctypes.data
        return address

    def backed(self, name: str, array: Data) -> Data:
        return array

    def new(self, shape: Sequence[int], dtype: str, device: Any) -> Data:
        return np.empty(shape, dtype)  # NumPy knows bfloat16 by name once the caller has imported ml_dtypes.

    def maker(self, shape: Sequence[int], dtype: str, device: str, strides: Sequence[int]) -> Callable[[], Data]:
        element = np.dtype(dtype)
        steps = [each * element.itemsize for each in strides] if all(shape) else None
        return lambda: np.ndarray(shape, element, strides=steps)

    def integers(self, values: Any, like: Data) -> Data:
        return np.asarray(values, np.int64)

    def peek(self, values: Any) -> Any:
        return np.asarray(values).tolist()

    def stack(self, arrays: Sequence[Data]) -> Data:
        return np.stack(arrays)

    def fresh_key(self, device: Any, draws: int) -> Key:
        return {}, list(GENERATOR.take(draws))

    def own_seed(self) -> int:
        return GENERATOR.seed

    def threads(self) -> None:
        return None

    def stream(self, device: str) -> int:
        return 0


NUMPY = _NumPy()
