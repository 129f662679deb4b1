"""The models that are timed, as Hugging Face folders."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

CACHE = Path(platformdirs.user_cache_dir("castiron-peers"))


class Checkpoint(NamedTuple):
    name: str
    stem: str  # Starts the names of its files in the cache.
    hub_id: str | None = None
    shape: Mapping[str, Any] = {}  # With no hub id, the config of a model with random weights.
    tokenizer: "Checkpoint | None" = None  # A GGUF file must have one. The converter pads it to the vocabulary.

    def __hash__(self) -> int:
        return hash(self.name)

    def folder(self) -> Path:
        from castiron.checkpoints import locate  # Late, to keep Castiron out of a peer's process and its memory.

        return locate(self.hub_id) if self.hub_id else _random(self, CACHE / "checkpoints" / self.stem)


def _llama(embed: int, hidden: int, layers: int, heads: int, kv_heads: int, vocab: int, tied: bool) -> dict[str, Any]:
    return dict(
        model_type="llama",
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        hidden_size=embed,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
        max_position_embeddings=8192,
        tie_word_embeddings=tied,
    )


SMOL_135M = Checkpoint("SmolLM2-135M", "135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
SMOL_360M = Checkpoint("SmolLM2-360M", "360M", "HuggingFaceTB/SmolLM2-360M-Instruct")
GPT2 = Checkpoint("GPT-2", "gpt2", "openai-community/gpt2")

# Speed depends only on the shape, and these need neither a download nor a licence agreement.
SHAPE_135M = Checkpoint("135M", "135M-shape", shape=_llama(576, 1536, 30, 9, 3, 49152, tied=True))  # SmolLM2-135M
SHAPE_1B = Checkpoint("1B", "1B-shape", shape=_llama(2048, 8192, 16, 32, 8, 128256, tied=True))  # Llama-3.2-1B
SHAPE_8B = Checkpoint("8B", "8B-shape", shape=_llama(4096, 14336, 32, 32, 8, 128256, tied=False))  # Llama-3.1-8B
SHAPE_GPT2 = Checkpoint("GPT-2", "gpt2-shape", shape=dict(model_type="gpt2", dtype="float32"))
RANDOM_1B = SHAPE_1B._replace(name="Random Llama 1B", stem="1B", tokenizer=SMOL_135M)
_QWEN3 = _llama(2048, 6144, 14, 16, 8, 151936, tied=True) | dict(model_type="qwen3", architectures=["Qwen3ForCausalLM"])
RANDOM_QWEN3 = Checkpoint(
    "Random Qwen3 1B", "qwen3-1B", shape=_QWEN3, tokenizer=SMOL_135M
)  # Half of Qwen3-1.7B's layers


def _random(model: Checkpoint, folder: Path) -> Path:
    if folder.exists():
        return folder

    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    partial = folder.with_suffix(".partial")
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.for_model(**model.shape)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(partial)
    for name in ("tokenizer.json", "tokenizer_config.json") if model.tokenizer else ():
        shutil.copyfile(model.tokenizer.folder() / name, partial / name)
    torch.cuda.empty_cache()
    return partial.rename(folder)
