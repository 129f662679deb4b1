"""Our attention within transformers' models."""

import math
from typing import Any

from castiron.errors import CastironError
from castiron.ops.attending import attention
from castiron.ops.library import Data

# With "sdpa" in the name, transformers refuses the models that would misread its masks.
_NAME = "castiron_sdpa"
_REFUSED = {"softcap": "soft-capping", "s_aux": "attention sinks", "head_mask": "a head mask", "cache": "a paged cache"}


def register_attention() -> str:
    """Gives the name to pass as `attn_implementation`."""
    import transformers.masking_utils

    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, transformers.masking_utils.sdpa_mask)
    return _NAME


def _attend(
    module: Any,
    q: Data,
    k: Data,
    v: Data,
    attention_mask: Data,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Data = None,
    **others: Any,
) -> tuple[Data, None]:
    """A mask, when there is one, holds all that is hidden: the future, padding and any window."""
    for name, feature in _REFUSED.items():
        if others.get(name) is not None:
            raise CastironError(f"This model's attention has {feature} ({name}), which ours lacks. Use eager.")
    if v.shape[3] != k.shape[3]:
        raise CastironError("This model's values and keys differ in head size, which our attention lacks. Use eager.")
    causal = (
        attention_mask is None
        and q.shape[2] > 1
        and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    )
    keys = q.shape[2] if causal else k.shape[2]  # The rest is a static cache that is still empty.
    mask = None if attention_mask is None else attention_mask[..., :keys]
    if position_bias is not None:
        bias = position_bias[..., :keys]
        mask = bias if mask is None else bias + mask if mask.is_floating_point() else bias.where(mask, -math.inf)
    k, v = (each[:, :, :keys] if each.shape[2] > keys else each for each in (k, v))
    mixed = attention(q, k, v, causal=bool(causal), mask=mask, scale=scaling, dropout_p=dropout)
    return mixed.transpose(1, 2).contiguous(), None
