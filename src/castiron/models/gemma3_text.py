"""Gemma 3's language model: six norms in a layer, and most layers local, with a window and a RoPE of their own."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from castiron.models import llama
from castiron.models.config import ACTIVATIONS, Config
from castiron.models.family import Architecture, Family
from castiron.models.naming import Source
from castiron.models.options import Options
from castiron.models.rope import Rotation, read_rotation
from castiron.models.windows import FULL, SLIDING, read_windows

_DEFAULTS = dict(vocab_size=262208, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, head_dim=256)
_DEFAULTS |= dict(num_attention_heads=8, num_key_value_heads=4, max_position_embeddings=131072, sliding_window=4096)


def _rotation(options: Options, config: Config, kind: str) -> Rotation:
    own = dict(options.section("rope_parameters").section(kind).values)
    if kind == FULL:
        theta, own = options.positive("rope_theta", 1e6), own | dict(options.section("rope_scaling").values)
    else:
        theta = options.positive("rope_local_base_freq", 1e4)
    return read_rotation(
        replace(options, values={"rope_theta": theta, "rope_parameters": own}), config.head_dim, config.max_context
    )


def read_config(options: Options) -> Config:
    options = options.with_defaults(**_DEFAULTS, tie_word_embeddings=True)
    options.forbid("use_bidirectional_attention", False)
    if options.section("rope_parameters").values.keys() - {FULL, SLIDING}:
        options.refuse("rope_parameters", f"it must have a section for each of {FULL} and {SLIDING}")
    plain = replace(options, values={**options.values, "rope_parameters": None, "rope_scaling": None})
    config, period = (
        llama.with_biases(llama.read_shared(plain), options, mlp=False),
        options.size("sliding_window_pattern", 6),
    )
    scale = options.positive("query_pre_attn_scalar", 256) ** -0.5
    return replace(
        config,
        activation=options.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        attention_scale=lambda layer: scale,
        rotation=_rotation(options, config, FULL),
        local_rotation=_rotation(options, config, SLIDING),
        windows=read_windows(options, config, (layer for layer in range(config.layers) if (layer + 1) % period)),
        embedding_scale=config.embed**0.5,
        gains_above_one=True,
        head_norms=True,
        branch_norms=True,
    )


def _from_gguf(usual: Mapping[str, Any], keys: Options, tensors: Collection[str]) -> dict[str, Any]:
    window, pattern = (
        keys.values.get("attention.sliding_window"),
        keys.values.get("attention.sliding_window_pattern", 6),
    )
    if not isinstance(pattern, list):
        pattern = [
            not pattern or (layer + 1) % keys.size("attention.sliding_window_pattern", 6)
            for layer in range(usual["num_hidden_layers"])
        ]
    is_27b = usual["num_hidden_layers"] == 62  # GGUF does not store the scale, and only that size has another.
    return {
        "sliding_window": window or usual["max_position_embeddings"],
        "layer_types": [SLIDING if window and each else FULL for each in pattern],
        "query_pre_attn_scalar": usual["hidden_size"] // usual["num_attention_heads"] if is_27b else usual["head_dim"],
        "rope_parameters": {
            FULL: usual["rope_parameters"],
            SLIDING: {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 1e4)},
        },
    }


_NORMS = {"proj_norm": "post_attention", "ln2": "pre_feedforward", "mlp_norm": "post_feedforward"}
_NAMING = llama.NAMING._replace(
    sources={
        **llama.NAMING.sources,
        **{f"{ours}_gamma": Source(f"layers.{{}}.{name}_layernorm.weight") for ours, name in _NORMS.items()},
    },
    leftovers=r"(vision_tower|multi_modal_projector)\..*",
    wrapper=r"(model\.)?language_model\.",
)
FAMILY = Family(read_config, _NAMING, Architecture("gemma3", _from_gguf, has_windows=True))
