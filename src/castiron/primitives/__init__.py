"""The operations that graphs are made of: one file for each family, with its shapes and its meaning in NumPy."""

from castiron.primitives.attention import PAGE_TOKENS, Attention, CacheWrite
from castiron.primitives.elementwise import Map, Rope
from castiron.primitives.gather import Gather
from castiron.primitives.matmul import Matmul
from castiron.primitives.normalize import Normalize
from castiron.primitives.sample import Sample, Setting

__all__ = [
    "PAGE_TOKENS",
    "Attention",
    "CacheWrite",
    "Gather",
    "Map",
    "Matmul",
    "Normalize",
    "Rope",
    "Sample",
    "Setting",
]
