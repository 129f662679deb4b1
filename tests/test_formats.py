import gguf
import ml_dtypes
import numpy as np

from castiron import formats
from castiron.ir.dtypes import BF16

Q8_0 = formats.WEIGHT_DTYPES["q8_0"]


def test_q8_0_is_ggufs_byte_for_byte():
    values = np.random.default_rng(0).standard_normal((50, 96), np.float32)
    values[0] = 0
    values[1, :32] = [127, *np.arange(-15, 16) + 0.5]  # Ties go away from zero.
    theirs = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    ours = formats.encode(values, Q8_0)
    assert ours.tobytes() == theirs.tobytes()
    assert np.array_equal(formats.decode(ours), gguf.dequantize(theirs, gguf.GGMLQuantizationType.Q8_0))


def test_bf16_rounds_to_nearest_even_and_keeps_nan():
    bits = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32)
    bits[:5] = 0x3F808000, 0x3F818000, 0x7F800000, 0x7F7FFFFF, 0x7FFFFFFF
    values = bits.view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert np.array_equal(formats.decode(formats.encode(values, BF16)), expected, equal_nan=True)
