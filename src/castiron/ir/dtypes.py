"""Element types. A block format is a type whose items hold several values each."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class DType:
    name: str
    item: np.dtype[Any] = field(compare=False)
    block: int = field(default=1, compare=False)  # Values in an item, along the last axis.

    def __repr__(self) -> str:
        return self.name

    def nbytes(self, values: int) -> int:
        return values // self.block * self.item.itemsize


F32 = DType("f32", np.dtype(np.float32))
F16 = DType("f16", np.dtype(np.float16))
BF16 = DType("bf16", np.dtype(np.uint16))  # NumPy lacks it, so arrays hold its bits.
FLOATS = (F32, BF16, F16)
I32 = DType("i32", np.dtype(np.int32))
I64 = DType("i64", np.dtype(np.int64))
U16 = DType("u16", np.dtype(np.uint16))
U8 = DType("u8", np.dtype(np.uint8))
INTEGERS = (I64, I32, U16, U8)
