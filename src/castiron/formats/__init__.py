"""The forms in which weights are stored. A block format is one file, listed here."""

import numpy as np

from castiron.formats import iq4_nl, q4_0, q4_1, q4_k, q5_0, q5_1, q5_k, q6_k, q8_0
from castiron.formats.base import BlockFormat
from castiron.formats.bf16 import round_to_bf16
from castiron.ir.dtypes import BF16, F16, F32, I32, Array, DType
from castiron.ir.formula import NUMPY, trace

BLOCK_FORMATS: dict[DType, BlockFormat] = {
    each.FORMAT.dtype: each.FORMAT for each in (q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, iq4_nl)
}
WEIGHT_DTYPES: dict[str, DType] = {dtype.name: dtype for dtype in [F32, BF16, F16, *BLOCK_FORMATS]}
CONVERSIONS = {name: each for name, each in WEIGHT_DTYPES.items() if each.block == 1 or BLOCK_FORMATS[each].encode}
_STORED_AS = {dtype.item: dtype for dtype in [I32, *WEIGHT_DTYPES.values()]}


def dtype_of(stored: Array) -> DType:
    return _STORED_AS[stored.dtype]


def decode(stored: Array) -> Array:
    """Floats of any format as f32; integers as they are."""
    dtype = dtype_of(stored)
    if dtype in BLOCK_FORMATS:
        return BLOCK_FORMATS[dtype].dequantize(stored)
    if dtype == BF16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32) if dtype == F16 else stored


def encode(values: Array, dtype: DType) -> Array:
    """What `decode` gave, as `dtype` stores it."""
    if dtype in BLOCK_FORMATS:
        return BLOCK_FORMATS[dtype].quantize(values)
    if dtype == BF16:
        (values,) = trace(round_to_bf16, 1).evaluate(NUMPY, values.astype(np.float32, copy=False))
    return values.astype(dtype.item, copy=False)


def converted(stored: Array, dtype: DType) -> Array:
    return stored if dtype_of(stored) == dtype else encode(decode(stored), dtype)


def rounded(values: Array, dtype: DType) -> Array:
    return decode(encode(values, dtype))
