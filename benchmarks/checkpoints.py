"""The models that are timed, as Hugging Face folders."""

import shutil
from pathlib import Path
from typing import NamedTuple

import platformdirs

CACHE = Path(platformdirs.user_cache_dir("castiron-peers"))


class Checkpoint(NamedTuple):
    name: str
    stem: str  # Starts the names of its files in the cache.
    hub_id: str | None  # None for the random model.

    def folder(self) -> Path:
        from castiron.checkpoints import locate  # Late, to keep Castiron out of a peer's process and its memory.

        return locate(self.hub_id) if self.hub_id else _random_llama(CACHE / "checkpoints" / self.stem)


SMOL_135M = Checkpoint("SmolLM2-135M", "135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
SMOL_360M = Checkpoint("SmolLM2-360M", "360M", "HuggingFaceTB/SmolLM2-360M-Instruct")
GPT2 = Checkpoint("GPT-2", "gpt2", "openai-community/gpt2")
RANDOM_1B = Checkpoint("Random Llama 1B", "1B", None)


def _random_llama(folder: Path) -> Path:
    """The shape of Llama-3.2-1B, whose real weights need a licence agreement. Speed depends only on the shape."""
    weights = folder / "model.safetensors"
    if weights.exists():
        return folder

    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=64,
        vocab_size=128256,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    config.save_pretrained(folder)
    # A GGUF file must have a tokenizer. The converter pads this smaller one to the model's vocabulary.
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(SMOL_135M.folder() / name, folder / name)

    with torch.device("meta"):
        shapes = {name: parameter.shape for name, parameter in LlamaForCausalLM(config).named_parameters()}
    torch.manual_seed(0)
    tensors = {
        name: (torch.ones(shape) if len(shape) == 1 else torch.empty(shape).normal_(std=0.02)).bfloat16()
        for name, shape in shapes.items()
    }
    partial = weights.with_suffix(".partial")
    save_file(tensors, partial, {"format": "pt"})
    partial.replace(weights)
    return folder
