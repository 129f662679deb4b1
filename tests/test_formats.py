import gguf
import ml_dtypes
import numpy as np
import pytest
from cases import BLOCKS, random_blocks

from castiron import formats
from castiron.ir.dtypes import BF16


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_quantising_is_ggufs_byte_for_byte(name):
    values = np.random.default_rng(0).standard_normal((50, 96), np.float32)
    values[0] = 0
    values[1, :32] = [127, *np.arange(-15, 16) + 0.5]  # Ties.
    values[2, :2] = 9, -9
    theirs = gguf.quantize(values, gguf.GGMLQuantizationType[name.upper()])
    assert formats.encode(values, formats.WEIGHT_DTYPES[name]).tobytes() == theirs.tobytes()


@pytest.mark.parametrize("name", BLOCKS)
def test_every_format_decodes_as_gguf_does_and_keeps_its_size(name):
    blocks = random_blocks(name, (2100, 512), np.random.default_rng(0))
    theirs = gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType[name.upper()])
    assert np.array_equal(formats.decode(blocks), theirs)
    format = formats.BLOCK_FORMATS[formats.dtype_of(blocks)]
    assert sum(field.kind.itemsize for field, _ in format.arranged) == blocks.itemsize


def test_bf16_rounds_to_nearest_even_and_keeps_nan():
    bits = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32)
    bits[:5] = 0x3F808000, 0x3F818000, 0x7F800000, 0x7F7FFFFF, 0x7FFFFFFF
    values = bits.view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert np.array_equal(formats.decode(formats.encode(values, BF16)), expected, equal_nan=True)
