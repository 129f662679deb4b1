"""The operations that graphs are made of: one file for each family, with shapes, NumPy meaning and gradient."""

from castiron.primitives.attention import PAGE_TOKENS, Attention, CacheWrite
from castiron.primitives.dropout import Draw, Dropout, DropoutMask
from castiron.primitives.elementwise import ADD, SCALAR, AddRows, AddSquares, Map, Rope
from castiron.primitives.feedback import LAST_DRAWN, Recall, Remember
from castiron.primitives.gather import AddAt, Gather
from castiron.primitives.loss import NO_TARGET, CrossEntropy, CrossEntropyGradient
from castiron.primitives.matmul import Matmul, Pack
from castiron.primitives.normalize import Normalize, NormalizeGradient
from castiron.primitives.sample import Sample, Setting
from castiron.primitives.self_attention import SelfAttention, SelfAttentionGradient

__all__ = [
    "ADD",
    "LAST_DRAWN",
    "NO_TARGET",
    "PAGE_TOKENS",
    "SCALAR",
    "AddAt",
    "AddRows",
    "AddSquares",
    "Attention",
    "CacheWrite",
    "CrossEntropy",
    "CrossEntropyGradient",
    "Draw",
    "Dropout",
    "DropoutMask",
    "Gather",
    "Map",
    "Matmul",
    "Normalize",
    "NormalizeGradient",
    "Pack",
    "Recall",
    "Remember",
    "Rope",
    "Sample",
    "SelfAttention",
    "SelfAttentionGradient",
    "Setting",
]
