"""How a caller's array lies under a graph's axes."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from castiron.ir.buffers import Borrowed
from castiron.ir.dims import Dim
from castiron.ops.recipe import Lying, Use


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In values.

    def reach(self) -> tuple[int, int]:
        """The range of the values that it touches, from its first."""
        spans = [(size - 1) * stride for size, stride in zip(*self, strict=True)]
        return sum(min(each, 0) for each in spans), sum(max(each, 0) for each in spans) + 1


def graph_shape(use: Use) -> tuple[Any, ...]:
    if len(use.axes) != 2:
        return use.shape if len(use.shape) == len(use.axes) else (1,)
    shape = math.prod(use.shape[:-1]), math.prod(use.shape[-1:])
    return shape[::-1] if use.transposed else shape


def sizes_of(uses: Mapping[str, Use]) -> dict[Dim, Any]:
    pairs = (pair for use in uses.values() for pair in zip(use.axes, graph_shape(use), strict=True))
    return {axis: size for axis, size in pairs if isinstance(axis, Dim)}


def new_strides(use: Use) -> tuple[Any, ...]:
    strides, stride = [1] * len(use.shape), 1
    for axis in reversed((1, 0) if use.transposed else use.order or range(len(use.shape))):
        strides[axis], stride = stride, stride * use.shape[axis]
    return tuple(strides)


def seen_by_graph(array: View, use: Use) -> View | None:
    """None if its leading axes are not evenly spaced rows."""
    strides = [0] * (len(use.shape) - len(array.shape)) + [
        stride * (size > 1) for size, stride in zip(*array, strict=True)
    ]
    if len(use.axes) != 2:
        return View(graph_shape(use), tuple(strides[: len(use.axes)] or [0]))
    leading = [(size, stride) for size, stride in zip(use.shape[:-1], strides, strict=False) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(leading)):
        return None
    pair = leading[-1][1] if leading else 0, strides[-1] if strides else 0
    return View(graph_shape(use), pair[::-1] if use.transposed else pair)


def borrow(name: str, view: View, use: Use, address: int, tiled: bool) -> tuple[Borrowed, dict[Dim, int]] | None:
    """What code may assume of the array, and the values of the strides that it is told. None if it needs a copy.

    Only a `tiled` device gains from alignment. It is taken only from what a new number of rows cannot change.
    """
    candidates = (1, 0) if len(view.shape) == 2 and use.lying is not Lying.BY_ROWS else (len(view.shape) - 1,)
    inner = next((axis for axis in candidates if view.strides[axis] == 1 or view.shape[axis] <= 1), None)
    strides, item = list(view.strides), use.dtype.nbytes(1)
    if inner is not None and len(strides) == 2 and view.shape[1 - inner] <= 1:
        strides[1 - inner] = view.shape[inner]
    overlapping = (
        tiled and inner is not None and use.lying is Lying.EITHER_WAY and strides[1 - inner] < view.shape[inner]
    )
    if (inner is None and use.lying is not Lying.ANYHOW) or overlapping:
        return None
    alignment, unit = item, 1
    if tiled and inner is not None:
        others = [stride * item for axis, stride in enumerate(strides) if axis != inner]
        if isinstance(length := use.axes[inner], int):
            alignment = math.gcd(16, address, length * item, *others)
            unit = alignment // item
        elif address % 16 == 0:
            alignment = 16
    dims = {axis: Dim(f"{name}.stride{axis}") for axis in range(len(strides)) if axis != inner}
    extents = tuple(1 if axis == inner else dims[axis] * unit for axis in range(len(strides)))
    return Borrowed(extents, alignment), {dim: strides[axis] // unit for axis, dim in dims.items()}


def overlaps_itself(view: View) -> bool:
    reach = 1
    for stride, size in sorted((abs(stride), size) for size, stride in zip(*view, strict=True) if size > 1):
        if stride < reach:
            return 0 not in view.shape
        reach += (size - 1) * stride
    return False
