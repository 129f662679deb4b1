"""Phi-3, 3.5 and 4: Llama with merged weights, a sliding window and LongRoPE."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from castiron.models import llama
from castiron.models.config import Config
from castiron.models.family import Architecture, Family
from castiron.models.naming import GATE_AND_UP, QKV, Source
from castiron.models.options import Options
from castiron.models.windows import read_windows


def read_config(options: Options) -> Config:
    options = options.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    for key in ("rope_scaling", "rope_parameters"):
        scaling = options.section(key).values
        if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # What LongRoPE was first called.
            options = replace(options, values={**options.values, key: {**scaling, "rope_type": "longrope"}})
    config = llama.read_shared(options)
    dropout = config.dropout._replace(residual=options.rate("resid_pdrop"))
    return replace(config, windows=read_windows(options, config, range(config.layers)), dropout=dropout)


def _from_gguf(usual: Mapping[str, Any], keys: Options, tensors: Collection[str]) -> dict[str, Any]:
    return {"sliding_window": keys.values.get("attention.sliding_window") or None}


_MERGED = {
    **{f"w{x}": Source("layers.{}.self_attn.qkv_proj.weight", part=part) for x, part in QKV.items()},
    **{f"mlp_{x}_w": Source("layers.{}.mlp.gate_up_proj.weight", part=part) for x, part in GATE_AND_UP.items()},
}
_NAMING = llama.NAMING._replace(sources={**llama.NAMING.sources, **_MERGED})
FAMILY = Family(
    read_config,
    _NAMING,
    Architecture("phi3", _from_gguf, has_head_size=False, has_rope_factors=True),
    supersedes_code=True,
)
