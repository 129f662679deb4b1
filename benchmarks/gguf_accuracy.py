"""Prints how much Castiron and llama.cpp lose on the same GGUF files, and how closely they agree on exported ones."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import castiron
from benchmarks import llama_cpp
from benchmarks.checkpoints import SMOL_135M, SMOL_360M
from benchmarks.table import print_cells, print_titles

PROSE, CONTEXT = Path(__file__).with_name("prose.txt"), 256

_SMALL = dict(vocab_size=49152, hidden_size=256, intermediate_size=512, num_hidden_layers=6, pad_token_id=0)
_SMALL |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=64, bos_token_id=1, eos_token_id=2)
_TRAINED = dict(factor=8.0, original_max_position_embeddings=64, rope_theta=5e4)
_LONGROPE = dict(rope_type="longrope", short_factor=[1.0] * 32, long_factor=np.linspace(1, 9, 32).tolist())
FAMILIES = {
    "gpt2": dict(vocab_size=49152, n_embd=256, n_layer=2, n_head=4),
    "llama": _SMALL | dict(rope_parameters=dict(rope_type="llama3", low_freq_factor=1, high_freq_factor=4, **_TRAINED)),
    "mistral": _SMALL,
    "qwen2": _SMALL | dict(rope_parameters=dict(rope_type="yarn", **_TRAINED), max_position_embeddings=512),
    "qwen3": _SMALL,
    "gemma3_text": _SMALL
    | dict(sliding_window=20, query_pre_attn_scalar=64, rope_scaling=dict(rope_type="linear", factor=8.0)),
    "phi3": _SMALL | dict(rope_parameters=_LONGROPE, original_max_position_embeddings=64),
    "smollm3": _SMALL,
}


def main() -> None:
    print_titles(["Castiron", "llama.cpp", "ratio"], first="Mean KL from f32")
    for model in (SMOL_135M, SMOL_360M):
        judge = transformers.AutoModelForCausalLM.from_pretrained(model.folder(), dtype=torch.float32)
        for file_type in ("Q8_0", "Q4_K_M", "Q4_0"):
            file = llama_cpp.gguf(model, file_type)
            chunks, theirs = llama_cpp.log_probabilities(file, PROSE, CONTEXT)
            with torch.no_grad():
                exact = _scored(judge(torch.tensor(chunks)).logits.numpy())
            ours, peer = (_divergence(exact, each) for each in (_ours(file, chunks), theirs))
            print_cells([f"{model.name} {file_type}", f"{ours:.4f}", f"{peer:.4f}", f"{ours / peer:.2f}"])
    print()
    print_titles(["llama.cpp on the export", "the untuned model"], first="Mean KL from a tuned model")
    with tempfile.TemporaryDirectory() as folder:
        _print_export("SmolLM2-135M Q4_K_M", llama_cpp.gguf(SMOL_135M, "Q4_K_M"), Path(folder, "smol"))
        for family in FAMILIES:
            _print_export(
                f"Random {family}", random_model(family, Path(folder, family)), Path(folder, f"tuned-{family}")
            )


def random_model(family: str, folder: Path) -> Path:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **FAMILIES[family]))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float(parameter.dim() == 1 and name.endswith("weight")), 0.08)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(SMOL_135M.folder() / name, folder / name)
    return folder


def _print_export(name: str, base: Path, tuned: Path) -> None:
    trainer = castiron.Trainer(base, CONTEXT, lora_rank=8, lr=1e-3, device="cpu")
    for _ in range(3):
        trainer.step([castiron.load_tokenizer(base).encode(PROSE.read_text())[:CONTEXT]])
    trainer.save(tuned)
    castiron.export_gguf(tuned, file := tuned.with_suffix(".gguf"))
    chunks, theirs = llama_cpp.log_probabilities(file, PROSE, CONTEXT)
    ours = _ours(tuned, chunks, "f32")
    print_cells([name, *(f"{_divergence(ours, each):.5f}" for each in (theirs, _ours(base, chunks, "f32")))])


def _scored(logits: np.ndarray) -> np.ndarray:
    """llama.cpp scores the second half of each chunk."""
    return logits[:, CONTEXT // 2 : -1]


def _ours(source: Path, chunks: np.ndarray, weights: str | None = None) -> np.ndarray:
    model = castiron.load(source, "cpu", weights, CONTEXT)
    return _scored(np.stack([model.logits(ids) for ids in chunks]))


def _divergence(exact: np.ndarray, found: np.ndarray) -> float:
    """llama.cpp saves nothing below 16 nats under the peak, so both get that floor."""
    both = (torch.tensor(each, dtype=torch.float64) for each in (exact, found))
    first, second = (each.clamp(min=each.amax(-1, keepdim=True) - 16).log_softmax(-1) for each in both)
    return (first.exp() * (first - second)).sum(-1).mean().item()


if __name__ == "__main__":
    main()
