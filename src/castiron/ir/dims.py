"""Symbolic sizes. A model's config fixes some; the rest are run-time values up to a planned bound."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Dim:
    """A named size, or arithmetic on sizes."""

    symbol: str  # The name, or the operator between `operands`.
    operands: tuple[Extent, ...] = ()

    def __mul__(self, other: Extent) -> Dim:
        return Dim("*", (self, other))

    __rmul__ = __mul__

    def __floordiv__(self, other: Extent) -> Dim:
        return Dim("//", (self, other))

    def __rfloordiv__(self, other: int) -> Dim:
        return Dim("//", (other, self))

    def __add__(self, other: Extent) -> Dim:
        return Dim("+", (self, other))

    __radd__ = __add__

    def ceil_div(self, size: int) -> Dim:
        return (self + (size - 1)) // size

    def aligned(self, size: int) -> Dim:
        return self.ceil_div(size) * size

    def __repr__(self) -> str:
        return f"({self.operands[0]} {self.symbol} {self.operands[1]})" if self.operands else self.symbol


Extent = Dim | int
Shape = tuple[Extent, ...]
Sizes = Mapping[Dim, int]


def substitute(extent: Extent, values: Mapping[Dim, Any]) -> Any:
    """Put in `values`, which may be anything that does arithmetic. Names without a value stay symbolic."""
    if isinstance(extent, int):
        return extent
    if not extent.operands:
        return values.get(extent, extent)
    left, right = (substitute(operand, values) for operand in extent.operands)
    return left * right if extent.symbol == "*" else left + right if extent.symbol == "+" else left // right


def symbols(extent: Extent) -> list[Dim]:
    if isinstance(extent, int):
        return []
    return [symbol for operand in extent.operands for symbol in symbols(operand)] if extent.operands else [extent]


def fixed(extent: Extent) -> int:
    if isinstance(extent, Dim):
        raise ValueError(f"{extent} must be known here")
    return extent


def concrete(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple(fixed(substitute(extent, sizes)) for extent in shape)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
