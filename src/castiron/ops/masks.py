"""Dropout, and its masks."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from castiron.errors import CastironError, require_integer
from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Dim
from castiron.ir.graph import Graph
from castiron.ops.library import Data, Library, library_of, numpy, pytorch
from castiron.ops.recipe import FLOAT_NAMES, ROWS, Lying, Operand, Use, key_uses
from castiron.ops.seeds import resolve_key, threshold_of
from castiron.primitives import Draw, DropAlone, MaskForm, ShowMask

_AXES = ROWS, Dim("items")
_COUNTED_ROWS, _COUNTED_COLUMNS = 2**32, 2**35  # What the generator's counter can tell apart.


def _require_countable(name: str, shape: Sequence[int]) -> None:
    if math.prod(shape[:-1]) >= _COUNTED_ROWS or math.prod(shape[-1:]) > _COUNTED_COLUMNS:
        raise CastironError(f"{name} is {list(shape)}, but a mask has fewer than 2^32 rows, and at most 2^35 columns.")


class Drop(NamedTuple):
    threshold: int

    @property
    def results(self) -> tuple[str, ...]:
        return ("result",)

    def check(self, operands: Mapping[str, Operand]) -> dict[str, Use]:
        x = operands["x"]
        _require_countable("x", x.shape)
        return dict.fromkeys(("x", "result"), Use(x.shape, _AXES, x.typed(FLOAT_NAMES), Lying.BY_ROWS)) | key_uses(
            operands
        )

    def trace(self, graph: Graph, given: Mapping[str, BufferSpec]) -> list[BufferSpec]:
        return graph.apply(
            DropAlone(Draw(self.threshold)), map(given.__getitem__, ("x", "seed", "offset")), ["dropped"]
        )


class Mask(NamedTuple):
    """Its result is always given."""

    threshold: int
    form: str

    @property
    def results(self) -> tuple[str, ...]:
        return ("result",)

    def check(self, operands: Mapping[str, Operand]) -> dict[str, Use]:
        out = operands["result"]
        dtype = out.typed({"bytes": ["bool", "uint8"], "bits": ["uint8"], "values": ["uint16"]}[self.form])
        return {"result": Use(out.shape, _AXES, dtype, Lying.BY_ROWS)} | key_uses(operands)

    def trace(self, graph: Graph, given: Mapping[str, BufferSpec]) -> list[BufferSpec]:
        op = ShowMask(Draw(self.threshold), MaskForm(self.form), _AXES)
        return graph.apply(op, map(given.__getitem__, ("columns", "seed", "offset")), ["shown"])


def dropout(x: Data, p: float, seed: Any = None, offset: Any = None) -> Data:
    """x where `dropout_mask(x.shape, p, seed, offset)` keeps it, scaled so that there is no bias, and 0 elsewhere."""
    library, recipe = library_of("x", x), Drop(threshold_of("p", p))
    tensors, numbers = resolve_key(library, x.device, seed, offset)
    return library.apply(recipe, {"x": x, **tensors}, numbers, {})[0]


def dropout_mask(
    shape: Any,
    p: float,
    seed: Any = None,
    offset: Any = None,
    device: Any = "cpu",
    packed: bool = False,
    out: Data = None,
) -> Data:
    """True means keep. If `packed`, eight columns share a byte, lowest first. See docs/ops.md."""
    sizes = [require_integer("shape", each, 0) for each in (shape if isinstance(shape, Sequence) else [shape])]
    _require_countable("shape", sizes)
    recipe, columns = Mask(threshold_of("p", p), "bits" if packed else "bytes"), math.prod(sizes[-1:])
    stored = (*sizes[:-1], (columns + 7) // 8) if packed else tuple(sizes)
    if out is None:
        library, device = _home(device, seed, offset)
        out = library.new(stored, "uint8" if packed else "bool", device)
    elif (library := library_of("out", out)) and tuple(out.shape) != stored:
        raise CastironError(f"out must be {list(stored)}, but it is {list(out.shape)}.")
    elif str(device) != "cpu" and not str(out.device).startswith(str(device)):
        raise CastironError(f"out is on the device {out.device}, but device is {device}.")
    tensors, numbers = resolve_key(library, out.device, seed, offset)
    return library.apply(recipe, tensors, [*numbers, columns], {"result": out})[0]


def _home(device: Any, *key: Any) -> tuple[Library, Any]:
    if str(device).split(":")[0] not in ("cpu", "cuda"):
        raise CastironError(f"There is no device {device!r}. Choose cpu, cuda or cuda:N.")
    if not isinstance(device, str) or device != "cpu":
        library = pytorch()
        if str(device) != "cpu" and not sys.modules["torch"].cuda.is_available():
            raise CastironError(f"device is {device}, but PyTorch finds no GPU.")
        return library, device
    torch = sys.modules.get("torch")
    tensors = [each for each in key if torch is not None and isinstance(each, torch.Tensor)]
    return (pytorch(), tensors[0].device) if tensors else (numpy(), device)


def random_values(library: Library, shape: Sequence[int], device: Any, seed: Any, offset: Any) -> Data:
    """What a mask compares with its threshold."""
    tensors, numbers = resolve_key(library, device, seed, offset)
    out = library.new(shape, "uint16", device)
    return library.apply(Mask(0, "values"), tensors, [*numbers, shape[-1]], {"result": out})[0]
