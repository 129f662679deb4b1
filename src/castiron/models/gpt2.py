"""GPT-2: LayerNorm, biases everywhere and learned positions. Its checkpoints store matrices transposed."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from castiron.models.config import ACTIVATIONS, MAX_HEADS, MAX_LAYERS, MAX_POSITIONS, MAX_VOCAB, Config, DropoutRates
from castiron.models.family import Architecture, Family
from castiron.models.naming import QKV, Naming, Source
from castiron.models.options import Options
from castiron.models.windows import refuse_windows


def read_config(options: Options) -> Config:
    options.forbid("add_cross_attention", False)
    embed, heads = options.size("n_embd"), options.size("n_head", limit=MAX_HEADS)
    if embed % heads:
        options.refuse("n_head", f"it must divide n_embd, which is {embed}")
    scale = (embed // heads) ** -0.5 if options.flag("scale_attn_weights", True) else 1.0
    by_layer = options.flag("scale_attn_by_inverse_layer_idx", False)
    layers = options.size("n_layer", limit=MAX_LAYERS)

    def initial_deviation(weight: str) -> float:
        joins_residual = weight in ("wo", "mlp_down_w")
        return options.positive("initializer_range", 0.02) / math.sqrt(2 * layers if joins_residual else 1)

    config = Config(
        vocab=options.size("vocab_size", limit=MAX_VOCAB),
        embed=embed,
        hidden=options.size("n_inner", 4 * embed),
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=embed // heads,
        max_context=options.size("n_positions", 1024, MAX_POSITIONS),
        norm_epsilon=options.positive("layer_norm_epsilon", 1e-5),
        activation=options.choice("activation_function", ACTIVATIONS, "gelu_new"),
        attention_scale=lambda layer: scale / (layer + 1) if by_layer else scale,
        tied_head=options.flag("tie_word_embeddings", True),
        layer_norm=True,
        attention_bias=True,
        projection_bias=True,
        mlp_bias=True,
        dropout=DropoutRates(*(options.rate(f"{place}_pdrop", 0.1) for place in ("embd", "attn", "resid"))),
        initial_deviation=initial_deviation,
    )
    return refuse_windows(options, config)


_NAMING = Naming(
    prefix="transformer.",
    sources={
        "token_embedding": Source("wte.weight"),
        "position_embedding": Source("wpe.weight"),
        **{f"ln{i}_gamma": Source(f"h.{{}}.ln_{i}.weight") for i in (1, 2)},
        **{f"ln{i}_beta": Source(f"h.{{}}.ln_{i}.bias") for i in (1, 2)},
        **{f"w{x}": Source("h.{}.attn.c_attn.weight", transposed=True, part=QKV[x]) for x in "qkv"},
        **{f"b{x}": Source("h.{}.attn.c_attn.bias", part=QKV[x]) for x in "qkv"},
        "wo": Source("h.{}.attn.c_proj.weight", transposed=True),
        "bo": Source("h.{}.attn.c_proj.bias"),
        "mlp_up_w": Source("h.{}.mlp.c_fc.weight", transposed=True),
        "mlp_up_b": Source("h.{}.mlp.c_fc.bias"),
        "mlp_down_w": Source("h.{}.mlp.c_proj.weight", transposed=True),
        "mlp_down_b": Source("h.{}.mlp.c_proj.bias"),
        "final_gamma": Source("ln_f.weight"),
        "final_beta": Source("ln_f.bias"),
        "lm_head": Source("lm_head.weight", prefixed=False),
    },
    leftovers=r".*\.attn\.(masked_)?bias",
)


def _from_gguf(usual: Mapping[str, Any], keys: Options, tensors: Collection[str]) -> dict[str, Any]:
    names = {"n_embd": "hidden_size", "n_head": "num_attention_heads", "n_layer": "num_hidden_layers"}
    names |= {"n_inner": "intermediate_size", "n_positions": "max_position_embeddings"}
    own = {name: usual[other] for name, other in names.items()}
    return own | {"layer_norm_epsilon": keys.positive("attention.layer_norm_epsilon")}


FAMILY = Family(read_config, _NAMING, Architecture("gpt2", _from_gguf))
