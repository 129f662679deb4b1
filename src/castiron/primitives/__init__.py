"""The operations that graphs are made of: one file for each family, with shapes, NumPy meaning and gradient."""

from castiron.primitives.attention import PAGE_TOKENS, Attention, CacheWrite
from castiron.primitives.dropout import Draw, DropAlone, Dropout, DropoutMask, MaskForm, ShowMask
from castiron.primitives.elementwise import ADD, SCALAR, AddRows, AddSquares, Map, Rope
from castiron.primitives.feedback import LAST_DRAWN, Recall, Remember
from castiron.primitives.gather import AddAt, Gather
from castiron.primitives.loss import NO_TARGET, CrossEntropy, CrossEntropyGradient
from castiron.primitives.matmul import Matmul, Pack
from castiron.primitives.normalize import Normalize, NormalizeGradient
from castiron.primitives.sample import Sample, Setting
from castiron.primitives.self_attention import CAUSAL, LOWEST, Band, SelfAttention, SelfAttentionGradient

__all__ = [
    "ADD",
    "CAUSAL",
    "LAST_DRAWN",
    "LOWEST",
    "NO_TARGET",
    "PAGE_TOKENS",
    "SCALAR",
    "AddAt",
    "AddRows",
    "AddSquares",
    "Attention",
    "Band",
    "CacheWrite",
    "CrossEntropy",
    "CrossEntropyGradient",
    "Draw",
    "DropAlone",
    "Dropout",
    "DropoutMask",
    "Gather",
    "Map",
    "MaskForm",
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
    "ShowMask",
]
