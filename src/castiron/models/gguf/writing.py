"""From a model's config to GGUF's keys. What llama.cpp would run differently is refused."""

from collections.abc import Collection
from typing import Any, NamedTuple, NoReturn

import numpy as np

from castiron.errors import CastironError
from castiron.ir.dtypes import Array
from castiron.models import Config, Family, identify
from castiron.models.family import Architecture
from castiron.models.gguf.reading import settings_of
from castiron.models.rope import Rotation, plain_frequencies, yarn_gain


class Description(NamedTuple):
    keys: dict[str, Any]
    factors: dict[str, Array]  # RoPE's, by their kind in `ROPE_FACTORS`.
    context: int


def _refuse(what: str) -> NoReturn:
    raise CastironError(f"GGUF cannot describe this model's {what}, so llama.cpp would answer differently.")


def describe(family: Family, config: Config, tensors: Collection[str]) -> Description:
    architecture, windows = family.architecture, config.windows.values()
    if not architecture.has_head_size and config.heads * config.head_dim != config.embed:
        _refuse("head size")
    # Where llama.cpp ignores a window, it is right only within one.
    context = config.max_context if architecture.has_windows else min([config.max_context, *windows])
    keys: dict[str, Any] = {
        "context_length": context,
        "vocab_size": config.vocab,
        "embedding_length": config.embed,
        "feed_forward_length": config.hidden,
        "block_count": config.layers,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        f"attention.layer_norm_{'' if config.layer_norm else 'rms_'}epsilon": config.norm_epsilon,
    }
    rope, factors = _rope(architecture, config.rotation, config.head_dim) if config.rotation else ({}, {})
    if architecture.has_windows and windows:
        keys["attention.sliding_window"] = max(windows)
        keys["attention.sliding_window_pattern"] = [layer in config.windows for layer in range(config.layers)]
    if config.local_rotation:
        keys["rope.freq_base_swa"] = config.local_rotation.scaling.positive("rope_theta")
    named = {f"{architecture.name}.{key}": value for key, value in (keys | rope).items()}
    _, reread = identify(
        settings_of(named | {"general.architecture": architecture.name}, config.vocab, tensors, factors, "GGUF")
    )
    for (what, ours), theirs in zip(_maths(config, context).items(), _maths(reread, context).values(), strict=True):
        if not (ours == theirs if callable(ours) else np.allclose(ours, theirs, atol=1e-4)):
            _refuse(what)
    return Description(named, factors, context)


def _rope(architecture: Architecture, rotation: Rotation, head_dim: int) -> tuple[dict[str, Any], dict[str, Array]]:
    scaling, factors, gain = rotation.scaling, {}, rotation.gain
    kind, theta = scaling.values["rope_type"], scaling.positive("rope_theta")
    trained = int(scaling.positive("original_max_position_embeddings"))
    keys: dict[str, Any] = {"dimension_count": head_dim, "freq_base": theta}
    if kind in ("linear", "yarn"):
        factor = scaling.positive("factor", scaling.positive("max_position_embeddings") / trained)
        keys |= {"scaling.type": kind, "scaling.factor": factor, "scaling.original_context_length": trained}
        gain /= yarn_gain(factor) if kind == "yarn" else 1
    elif architecture.has_rope_factors and rotation.long_frequencies is not None:
        keys |= {"scaling.type": "longrope", "scaling.original_context_length": trained}
        factors = {"short": rotation.frequencies, "long": rotation.long_frequencies}
    elif architecture.has_rope_factors and kind == "llama3":
        factors = {"both": rotation.frequencies}
    if gain != 1:
        keys["scaling.attn_factor"] = gain
    slowed = {name: (plain_frequencies(theta, head_dim) / each).astype(np.float32) for name, each in factors.items()}
    return {f"rope.{key}": value for key, value in keys.items()}, slowed


def _maths(config: Config, context: int) -> dict[str, Any]:
    layers, rotations = range(config.layers), filter(None, (config.rotation, config.local_rotation))
    return {
        "activation": config.activation,
        "attention scale": [config.attention_scale(layer) * config.head_dim**0.5 for layer in layers],
        "biases": [config.attention_bias, config.projection_bias, config.mlp_bias],
        "layers without RoPE": [layer in config.unrotated for layer in layers],
        "sliding windows": [min(config.windows.get(layer, context), context) for layer in layers],
        "RoPE scaling": [each.table(size, slice(0, 64)) for each in rotations for size in (1, context)],
    }
