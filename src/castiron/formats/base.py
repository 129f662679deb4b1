"""What a block format must say of itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from castiron.ir.dtypes import Array, DType
from castiron.ir.formula import NUMPY, Expr, Formula, to_float, trace


class Field(NamedTuple):
    """One item of a block: a 32-bit word, or an f16 that formulas see as f32."""

    offset: int
    is_half: bool


@dataclass(frozen=True)
class BlockFormat:
    """Integer codes times a scale.

    `encode` takes a block's values and gives its fields. `unpack` takes the fields and gives the scale, then the
    codes as words of four signed bytes, lowest first.
    """

    dtype: DType
    encode: Callable[..., Sequence[Expr]]
    unpack: Callable[..., Sequence[Expr]]

    @cached_property
    def fields(self) -> list[Field]:
        layout: Any = self.dtype.item.fields
        return [Field(offset, kind == np.float16) for kind, offset in layout.values()]

    @cached_property
    def encoder(self) -> Formula:
        return trace(self.encode, self.dtype.block)

    @cached_property
    def unpacker(self) -> Formula:
        return trace(self.unpack, len(self.fields))

    @cached_property
    def decoder(self) -> Formula:
        def decode(*fields: Expr) -> list[Expr]:
            scale, *words = self.unpack(*fields)
            return [scale * (to_float((word >> shift & 0xFF) ^ 0x80) - 128.0) for word in words for shift in _BYTES]

        return trace(decode, len(self.fields))

    def quantize(self, values: Array) -> Array:
        """[..., n] floats to [..., n / block] blocks."""
        columns = values.astype(np.float32).reshape(*values.shape[:-1], -1, self.dtype.block)
        blocks = np.empty(columns.shape[:-1], self.dtype.item)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            fields = self.encoder.evaluate(NUMPY, *np.moveaxis(columns, -1, 0))
        for name, field in zip(blocks.dtype.names or (), fields, strict=True):
            blocks[name] = field
        return blocks

    def dequantize(self, blocks: Array) -> Array:
        stored = [blocks[name] for name in blocks.dtype.names or ()]
        fields = [each.astype(np.float32) if each.dtype == np.float16 else each for each in stored]
        return np.stack(self.decoder.evaluate(NUMPY, *fields), -1).reshape(*blocks.shape[:-1], -1)


_BYTES = (0, 8, 16, 24)


def join_bytes(codes: Sequence[Expr]) -> list[Expr]:
    """Put each four codes into one word."""
    quads = zip(*(codes[start::4] for start in range(4)), strict=True)
    return [a & 0xFF | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24 for a, b, c, d in quads]
