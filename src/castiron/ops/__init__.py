"""The models' kernels for anyone's arrays or tensors. Each operation is a small graph through the same compiler."""

from castiron.ops.attending import attention
from castiron.ops.hugging_face import register_attention
from castiron.ops.masks import dropout, dropout_mask
from castiron.ops.perceptron import mlp
from castiron.ops.seeds import manual_seed

__all__ = ["attention", "dropout", "dropout_mask", "manual_seed", "mlp", "register_attention"]
