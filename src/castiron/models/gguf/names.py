"""What GGUF calls each weight. The names are the same in every family."""

from castiron.models import Config, Family
from castiron.models.naming import Naming, Source

ROPE_FACTORS = {"both": "rope_freqs.weight", "short": "rope_factors_short.weight", "long": "rope_factors_long.weight"}

_NORMS = {"ln1": "attn_norm", "ln2": "ffn_norm", "q_norm": "attn_q_norm", "k_norm": "attn_k_norm"}
_NORMS |= {"proj_norm": "post_attention_norm", "mlp_norm": "post_ffw_norm"}
_LAYER = {
    **{(f"{ours}_gamma", f"{ours}_beta"): theirs for ours, theirs in _NORMS.items()},
    **{(f"w{x}", f"b{x}"): f"attn_{x}" for x in "qkv"},
    ("wo", "bo"): "attn_output",
    **{(f"mlp_{x}_w", f"mlp_{x}_b"): f"ffn_{x}" for x in ("gate", "up", "down")},
}
_NAMES = {
    "token_embedding": "token_embd.weight",
    "position_embedding": "position_embd.weight",
    "final_gamma": "output_norm.weight",
    "final_beta": "output_norm.bias",
    "lm_head": "output.weight",
    **{
        ours: f"blk.{{}}.{module}.{kind}"
        for pair, module in _LAYER.items()
        for ours, kind in zip(pair, ("weight", "bias"), strict=True)
    },
}


def gguf_naming(family: Family, config: Config) -> Naming:
    """Weights that a family's checkpoints merge are merged here too."""

    def source(weight: str, original: Source) -> Source:
        name = _NAMES[weight]
        if original.part:
            name = f"blk.{{}}.{'ffn_up' if weight.startswith('mlp') else 'attn_qkv'}.{name.rpartition('.')[2]}"
        paired = family.architecture.pairs_neighbours and weight in ("wq", "wk", "bq", "bk")
        added = config.gains_above_one and weight.endswith("_gamma")
        return Source(name, part=original.part, paired=config.head_dim * paired, added=float(added))

    sources = {weight: source(weight, original) for weight, original in family.naming.sources.items()}
    return Naming("", sources, leftovers="|".join(ROPE_FACTORS.values()))
