"""What the shared blocks need to know of a model."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from castiron.errors import CastironError
from castiron.ir import functions
from castiron.models.rope import Rotation

MAX_LAYERS, MAX_HEADS, MAX_HEAD_DIM, MAX_VOCAB, MAX_POSITIONS = 1024, 256, 512, 2**22, 2**24
MAX_GROUP_VALUES = 16384  # Attention keeps those of a token on the stack.

ACTIVATIONS: dict[str, functions.Activation] = {
    "gelu": functions.gelu,
    "gelu_new": functions.gelu_tanh,
    "gelu_fast": functions.gelu_tanh,
    "gelu_pytorch_tanh": functions.gelu_tanh,
    "relu": functions.relu,
    "silu": functions.silu,
    "swish": functions.silu,
}


class DropoutRates(NamedTuple):
    """None where the model has no such dropout."""

    embedding: float | None = None
    attention: float | None = None
    residual: float | None = None
    lora: float | None = None


NO_DROPOUT = DropoutRates()


class Lora(NamedTuple):
    """Adds scale * B A to a linear layer's weight."""

    rank: int
    scale: float


@dataclass(frozen=True)
class Config:
    vocab: int
    embed: int
    hidden: int  # The MLP's inner width.
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    norm_epsilon: float
    activation: functions.Activation
    attention_scale: Callable[[int], float]  # Of the layer's index.
    tied_head: bool
    rotation: Rotation | None = None  # Without RoPE, positions are learned.
    local_rotation: Rotation | None = None  # If the layers that have a window turn differently.
    unrotated: Collection[int] = ()  # Layers with no positions at all.
    windows: Mapping[int, int] = field(default_factory=dict)  # By layer: how many tokens each sees, with itself.
    embedding_scale: float = 1.0
    layer_norm: bool = False  # Instead of RMSNorm.
    gains_above_one: bool = False  # Norms store their gain less one.
    head_norms: bool = False  # On queries and keys.
    branch_norms: bool = False  # On what attention and the MLP add to the residual.
    gated_mlp: bool = False
    attention_bias: bool = False
    projection_bias: bool = False
    mlp_bias: bool = False
    lora: Lora | None = None
    dropout: DropoutRates = NO_DROPOUT  # In training.
    initial_deviation: Callable[[str], float] = lambda weight: 0.02  # Of a matrix that starts at random.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise CastironError(f"The model has {self.heads} heads, which {self.kv_heads} key heads cannot share.")
        if self.heads // self.kv_heads * self.head_dim > MAX_GROUP_VALUES:
            raise CastironError(
                f"The model gives one key head over {MAX_GROUP_VALUES:,} query values, which is too many."
            )
        if not 0 < self.head_dim <= MAX_HEAD_DIM or (self.rotation and self.head_dim % 2):
            raise CastironError(
                f"The model has heads of size {self.head_dim}: it must be 1 to {MAX_HEAD_DIM}, and even for RoPE."
            )
