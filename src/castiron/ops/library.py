"""What the operations need of NumPy or of PyTorch."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from castiron.errors import CastironError
from castiron.ops.recipe import ARGUMENTS, Recipe

Data = Any  # An array or a tensor.
Key = tuple[dict[str, Data], list[int]]  # Those of a seed and an offset that are tensors, and both as numbers.


class Facts(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # In values. None if kernels cannot read it where it lies.
    dtype: str
    device: str
    writable: bool = True


class Library(Protocol):
    kind: type[Any]

    def apply(
        self, recipe: Recipe, inputs: dict[str, Data], numbers: Sequence[int], outs: Mapping[str, Data]
    ) -> Sequence[Data]:
        """An operation's results. Those in `outs` are written there."""

    def fingerprint(self, array: Data) -> Hashable:
        """Its facts, at the least cost."""

    def facts(self, array: Data) -> Facts: ...

    def strides(self, array: Data) -> Sequence[int]: ...

    def address(self, array: Data) -> int: ...

    def backed(self, name: str, array: Data) -> Data:
        """Its values in memory, for one whose address is null."""

    def new(self, shape: Sequence[int], dtype: str, device: Any) -> Data:
        """It holds anything."""

    def maker(self, shape: Sequence[int], dtype: str, device: str, strides: Sequence[int]) -> Callable[[], Data]:
        """`new` at the least cost, with strides that leave no gaps."""

    def integers(self, values: Any, like: Data) -> Data:
        """From a list, an array or a tensor, on the device of `like`."""

    def peek(self, values: Any) -> Any:
        """Them as a list, or None if that would wait for a device."""

    def stack(self, arrays: Sequence[Data]) -> Data: ...

    def fresh_key(self, device: Any, draws: int) -> Key:
        """For so many offsets."""

    def own_seed(self) -> int: ...

    def threads(self) -> int | None: ...

    def stream(self, device: str) -> int: ...


def library_of(name: str, array: Data) -> Library:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return pytorch()
    if isinstance(array, np.ndarray):
        return numpy()
    raise CastironError(f"{name} must be a NumPy array or a PyTorch tensor, not {type(array).__name__}.")


def numpy() -> Library:
    import castiron.ops.arrays as arrays

    return arrays.NUMPY


def pytorch() -> Library:
    try:
        import castiron.ops.tensors as tensors
    except ModuleNotFoundError as error:
        raise CastironError(f"A device other than cpu gives a tensor, and so needs PyTorch: {error}.") from error
    return tensors.PYTORCH


def fill(library: Library, name: str, out: Data, result: Data) -> Data:
    """For a result that could not be written in place."""
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        wanted, found = (
            f"{each.dtype} {list(each.shape)} on {each.device}" for each in map(library.facts, (result, out))
        )
        raise CastironError(f"{ARGUMENTS[name]} must be {wanted}, but it is {found}.")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise CastironError(f"{ARGUMENTS[name]} must be writable.")
    out[...] = result
    return out


def present(library: Library, names: Sequence[str], arrays: Sequence[Data]) -> dict[str, Data]:
    """Those that are not None, which must all be of the library's kind."""
    given, kind = {}, library.kind
    for name, array in zip(names, arrays, strict=True):
        if array is not None:
            if not isinstance(array, kind):
                wanted, found = kind.__name__, type(array).__name__
                raise CastironError(f"{ARGUMENTS.get(name, name)} must be a {wanted} as the others are, not {found}.")
            given[name] = array
    return given
