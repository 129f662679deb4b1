"""Model families. Each is one file, named after its `model_type`, that defines `FAMILY`."""

from castiron.models import gpt2, llama
from castiron.models.config import Config
from castiron.models.family import Family
from castiron.models.options import Options

__all__ = ["FAMILIES", "Config", "Family", "Options", "identify"]

FAMILIES = {"gpt2": gpt2.FAMILY, "llama": llama.FAMILY}

# Options of other families and of quantisers, with the values at which they do nothing.
_UNSUPPORTED: dict[str, object] = {
    "quantization_config": None,
    "auto_map": None,  # The repository's own code defines the model, and we never run it.
    "is_causal": True,
    "pruned_heads": {},
    "rope_interleaved": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


def identify(options: Options) -> tuple[Family, Config]:
    family = options.choice("model_type", FAMILIES)
    for key, neutral in _UNSUPPORTED.items():
        options.forbid(key, neutral)
    if options.flag("use_sliding_window", True):
        options.forbid("sliding_window")
    config = family.read_config(options)
    options.forbid("layer_types", ["full_attention"] * config.layers)
    return family, config
