"""Model families. Each is one file, named after its `model_type`, that defines `FAMILY`."""

from dataclasses import replace

from castiron.models import gemma3_text, gpt2, llama, mistral, phi3, qwen2, qwen3, smollm3
from castiron.models.buffers import config_sizes
from castiron.models.config import Config
from castiron.models.family import Family
from castiron.models.options import Options

__all__ = ["FAMILIES", "Config", "Family", "Options", "identify", "language_model"]

FAMILIES = {
    each.__name__.rpartition(".")[2]: each.FAMILY
    for each in (gpt2, llama, mistral, qwen2, qwen3, gemma3_text, phi3, smollm3)
} | {"ministral": mistral.FAMILY}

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


def language_model(options: Options) -> Options:
    """The settings for text, of a model that may also see images."""
    inner = f"{options.values.get('model_type')}_text"
    if inner not in FAMILIES:
        return options
    outer = ("eos_token_id", "bos_token_id", "dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
    shared = {key: options.values[key] for key in outer if key in options}
    return Options({**options.section("text_config").values, **shared, "model_type": inner}, options.origin)


def identify(options: Options) -> tuple[Family, Config]:
    family = options.choice("model_type", FAMILIES)
    for key, neutral in _UNSUPPORTED.items():
        if not (key == "auto_map" and family.supersedes_code):
            options.forbid(key, neutral)
    config = family.read_config(options)
    return replace(family, naming=family.naming.sized(config_sizes(config))), config
