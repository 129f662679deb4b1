"""Prints how far Castiron's logits are from those of transformers in f32, on a page of model-written prose."""

from pathlib import Path

import torch
import transformers

import castiron
from benchmarks.checkpoints import GPT2, SMOL_135M, SMOL_360M

TOKENS = 512


def main() -> None:
    text = Path(__file__).with_name("prose.txt").read_text()
    print("| Model | f32, relative error | bf16, mean KL | q8_0, mean KL |\n| --- | ---: | ---: | ---: |")
    for model in (SMOL_135M, SMOL_360M, GPT2):
        folder = model.folder()
        ids = castiron.load_tokenizer(folder).encode(text)[:TOKENS]
        with torch.no_grad():
            judge = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            exact = judge(torch.tensor([ids])).logits[0].double()
        f32, *smaller = (
            torch.tensor(castiron.load(folder, weights=weights).logits(ids)).double()
            for weights in ("f32", "bf16", "q8_0")
        )
        divergences = [(exact.softmax(1) * (exact.log_softmax(1) - each.log_softmax(1))).sum(1) for each in smaller]
        cells = [f"{(f32 - exact).norm() / exact.norm():.1e}", *(f"{each.mean():.5f}" for each in divergences)]
        print(f"| {model.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
