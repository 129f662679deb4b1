"""Llama and its kin, such as SmolLM2: RMSNorm, RoPE, grouped key heads and a gated MLP."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from castiron.models.config import (
    ACTIVATIONS,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_POSITIONS,
    MAX_VOCAB,
    Config,
    DropoutRates,
)
from castiron.models.family import Architecture, Family
from castiron.models.naming import Naming, Source
from castiron.models.options import Options
from castiron.models.rope import read_rotation
from castiron.models.windows import refuse_windows


def read_shared(options: Options) -> Config:
    """The settings that Llama's descendants have too."""
    embed, heads = options.size("hidden_size"), options.size("num_attention_heads", limit=MAX_HEADS)
    head_dim = options.size("head_dim", embed // heads, MAX_HEAD_DIM)
    max_context = options.size("max_position_embeddings", 2048, MAX_POSITIONS)
    rotation = read_rotation(options, head_dim, max_context)
    return Config(
        vocab=options.size("vocab_size", limit=MAX_VOCAB),
        embed=embed,
        hidden=options.size("intermediate_size"),
        layers=options.size("num_hidden_layers", limit=MAX_LAYERS),
        heads=heads,
        kv_heads=options.size("num_key_value_heads", heads),
        head_dim=head_dim,
        max_context=min(max(max_context, rotation.reach), MAX_POSITIONS),
        norm_epsilon=options.positive("rms_norm_eps", 1e-6),
        activation=options.choice("hidden_act", ACTIVATIONS, "silu"),
        attention_scale=lambda layer: head_dim**-0.5,
        tied_head=options.flag("tie_word_embeddings", False),
        rotation=rotation,
        gated_mlp=True,
        dropout=DropoutRates(attention=options.rate("attention_dropout")),
        initial_deviation=lambda weight: options.positive("initializer_range", 0.02),
    )


def with_biases(config: Config, options: Options, mlp: bool = True) -> Config:
    attention = options.flag("attention_bias", False)
    return replace(
        config, attention_bias=attention, projection_bias=attention, mlp_bias=mlp and options.flag("mlp_bias", False)
    )


def read_config(options: Options) -> Config:
    return refuse_windows(options, with_biases(read_shared(options), options))


def _from_gguf(usual: Mapping[str, Any], keys: Options, tensors: Collection[str]) -> dict[str, Any]:
    biases = {"attention_bias": ("attn_q", "attn_output"), "mlp_bias": ("ffn_up", "ffn_down")}
    return {key: any(f"blk.0.{name}.bias" in tensors for name in names) for key, names in biases.items()}


NAMING = Naming(
    prefix="model.",
    sources={
        "token_embedding": Source("embed_tokens.weight"),
        "ln1_gamma": Source("layers.{}.input_layernorm.weight"),
        **{f"w{x}": Source(f"layers.{{}}.self_attn.{x}_proj.weight") for x in "qkvo"},
        **{f"b{x}": Source(f"layers.{{}}.self_attn.{x}_proj.bias") for x in "qkvo"},
        **{f"{x}_norm_gamma": Source(f"layers.{{}}.self_attn.{x}_norm.weight") for x in "qk"},
        "ln2_gamma": Source("layers.{}.post_attention_layernorm.weight"),
        **{f"mlp_{x}_w": Source(f"layers.{{}}.mlp.{x}_proj.weight") for x in ("gate", "up", "down")},
        **{f"mlp_{x}_b": Source(f"layers.{{}}.mlp.{x}_proj.bias") for x in ("gate", "up", "down")},
        "final_gamma": Source("norm.weight"),
        "lm_head": Source("lm_head.weight", prefixed=False),
    },
    leftovers=r".*rotary_emb\.inv_freq",
)
ARCHITECTURE = Architecture("llama", _from_gguf, pairs_neighbours=True, has_rope_factors=True)
FAMILY = Family(read_config, NAMING, ARCHITECTURE)
