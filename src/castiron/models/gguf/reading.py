"""From a GGUF file's keys to the settings that a config.json would hold, so that families read only those."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from castiron import formats
from castiron.checkpoints import GgufFile, StoredTensor
from castiron.errors import CastironError
from castiron.ir.dtypes import Array
from castiron.models import FAMILIES, Options
from castiron.models.config import MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_POSITIONS
from castiron.models.gguf.names import ROPE_FACTORS
from castiron.models.rope import yarn_gain

SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SAMPLING |= {"penalty_repeat": "repetition_penalty"}

# With the values at which they do nothing.
_UNSUPPORTED = {"expert_count": 0, "attention.causal": True, "pooling_type": 0, "attention.max_alibi_bias": 0}
_UNSUPPORTED |= {"final_logit_softcapping": 0, "attn_logit_softcapping": 0, "rope.scaling.yarn_log_multiplier": 0}
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_YARN |= {"yarn_attn_factor": "attention_factor"}


def _keys(metadata: Mapping[str, Any], prefix: str, origin: str) -> Options:
    """Those under a prefix. No list of settings is longer than the layers are many."""
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return Options(
        {key: each[: MAX_LAYERS + 1].tolist() if isinstance(each, np.ndarray) else each for key, each in own.items()},
        f"{origin}, under {prefix[:-1]},",
    )


def _factors(tensor: StoredTensor) -> Array:
    if len(tensor.shape) != 1 or tensor.shape[0] > MAX_HEAD_DIM:
        raise CastironError(f"Tensor {tensor.name} in {tensor.path} must hold a factor for each of RoPE's frequencies.")
    return formats.decode(tensor.map())


def read_settings(file: GgufFile, origin: str) -> Options:
    embedding = file.tensors.get("token_embd.weight")
    _keys(file.metadata, "general.", origin).choice("type", {"model": None}, "model")
    if embedding is None:
        raise CastironError(f"{origin} lacks the tensor token_embd.weight. Give a whole language model.")
    factors = {kind: _factors(file.tensors[name]) for kind, name in ROPE_FACTORS.items() if name in file.tensors}
    return settings_of(file.metadata, embedding.shape[0], file.tensors, factors, origin)


def settings_of(
    metadata: Mapping[str, Any], vocab: int, tensors: Collection[str], factors: Mapping[str, Array], origin: str
) -> Options:
    kinds = {family.architecture.name: kind for kind, family in reversed(FAMILIES.items())}  # The first has the name.
    kind = _keys(metadata, "general.", origin).choice("architecture", dict(sorted(kinds.items())))
    architecture = FAMILIES[kind].architecture
    keys = _keys(metadata, f"{architecture.name}.", origin)
    embed, heads = keys.size("embedding_length"), keys.size("attention.head_count", limit=MAX_HEADS)
    head_dim = keys.size("attention.key_length", embed // heads, MAX_HEAD_DIM)
    for key, neutral in (_UNSUPPORTED | {"attention.value_length": head_dim, "rope.dimension_count": head_dim}).items():
        keys.forbid(key, neutral)
    context = keys.size("context_length", limit=MAX_POSITIONS)
    trained = keys.size("rope.scaling.original_context_length", context, MAX_POSITIONS)
    usual: dict[str, Any] = {
        "hidden_size": embed,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count", limit=MAX_LAYERS),
        "num_attention_heads": heads,
        "max_position_embeddings": context,
    }
    if "position_embd.weight" not in tensors:
        usual |= {
            "num_key_value_heads": keys.size("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
            "original_max_position_embeddings": trained,
            "rope_parameters": _rope(keys, head_dim, trained, factors),
        }
    ids = _keys(metadata, "tokenizer.ggml.", origin).values
    common = {"model_type": kind, "vocab_size": vocab, "tie_word_embeddings": "output.weight" not in tensors}
    common |= {key: ids.get(key) for key in ("bos_token_id", "eos_token_id")} | {"pad_token_id": None}
    return Options(common | usual | architecture.settings(usual, keys, tensors), origin)


def _rope(keys: Options, head_dim: int, trained: int, factors: Mapping[str, Array]) -> dict[str, Any]:
    kind = keys.choice("rope.scaling.type", {each: each for each in ("none", "linear", "yarn", "longrope")}, "linear")
    named = [key for key in ("rope.scaling.factor", "rope.scale_linear") if keys.values.get(key) and kind != "none"]
    factor, gain = keys.positive(named[0]) if named else 1.0, keys.positive("rope.scaling.attn_factor", 1)
    plain = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10_000)}
    stretched = plain | {"original_max_position_embeddings": trained, "attention_factor": gain}
    if kind == "yarn":
        keys.forbid("rope.scaling.yarn_ext_factor", 1)
        if factors:
            keys.refuse("rope.scaling.type", "Castiron cannot combine that with a tensor of factors")
        given = {ours: keys.values[key] for name, ours in _YARN.items() if (key := f"rope.scaling.{name}") in keys}
        return stretched | {"rope_type": "yarn", "factor": factor, "attention_factor": gain * yarn_gain(factor)} | given
    if factors or gain != 1:  # LongRoPE can say any factors, such as Llama 3's.
        each = {f"{x}_factor": factors.get("both", factors.get(x, np.ones(head_dim // 2))) for x in ("short", "long")}
        return stretched | {"rope_type": "longrope"} | {key: (values * factor).tolist() for key, values in each.items()}
    return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}


def read_sampling(file: GgufFile, origin: str) -> Options:
    """As a generation_config.json would hold it."""
    keys = _keys(file.metadata, "general.sampling.", origin)
    given = {ours: keys.values[theirs] for theirs, ours in SAMPLING.items() if theirs in keys}
    return Options(given | {"do_sample": bool(given.keys() - {"repetition_penalty"})}, origin)
