"""Prints how far Castiron's logits and gradients are from those of transformers in f32, on model-written prose."""

import math
from pathlib import Path

import torch
import transformers

import castiron
from benchmarks.checkpoints import GPT2, SMOL_135M, SMOL_360M
from benchmarks.table import print_cells, print_titles

TOKENS = 512
FIRST_SAMPLE = 300  # For gradients, the tokens are cut into two samples of unequal lengths.

Gradients = dict[str, torch.Tensor]


def main() -> None:
    text = Path(__file__).with_name("prose.txt").read_text()
    _print_logits(text)
    print()
    _print_gradients(text)


def _print_logits(text: str) -> None:
    print_titles(["f32, relative error", "bf16, mean KL", "q8_0, mean KL"], first="Model")
    for model in (SMOL_135M, SMOL_360M, GPT2):
        folder = model.folder()
        ids = castiron.load_tokenizer(folder).encode(text)[:TOKENS]
        with torch.no_grad():
            judge = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            exact = judge(torch.tensor([ids])).logits[0].double()
        f32, *smaller = (
            torch.tensor(castiron.load(folder, "cpu", weights).logits(ids)).double()
            for weights in ("f32", "bf16", "q8_0")
        )
        divergences = [(exact.softmax(1) * (exact.log_softmax(1) - each.log_softmax(1))).sum(1) for each in smaller]
        cells = [f"{(f32 - exact).norm() / exact.norm():.1e}", *(f"{each.mean():.5f}" for each in divergences)]
        print_cells([model.name, *cells])


def _print_gradients(text: str) -> None:
    print_titles(["f32", "bf16", "PyTorch bf16 autocast"], first="Whole gradient, relative error")
    for model in (SMOL_135M, GPT2):
        folder = model.folder()
        ids = castiron.load_tokenizer(folder).encode(text)[:TOKENS]
        samples = [ids[:FIRST_SAMPLE], ids[FIRST_SAMPLE:]]
        exact = pytorch_gradients(folder, samples, autocast=False)
        errors = [gradient_error(our_gradients(folder, samples, precision), exact) for precision in ("f32", "bf16")]
        errors.append(gradient_error(pytorch_gradients(folder, samples, autocast=True), exact))
        print_cells([model.name, *(f"{error:.2e}" for error in errors)])


def our_gradients(folder: Path, samples: list[list[int]], precision: str, device: str = "cpu") -> Gradients:
    trainer = castiron.Trainer(folder, batch_tokens=TOKENS, precision=precision, dropout=0, device=device)
    trainer.step(samples)
    return {
        name.removeprefix("transformer."): torch.from_numpy(gradient) for name, gradient in trainer.gradients().items()
    }


def pytorch_gradients(folder: Path, samples: list[list[int]], autocast: bool, device: str = "cpu") -> Gradients:
    model = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).eval()
    )  # So no dropout.
    predicted = sum(len(sample) - 1 for sample in samples)
    for sample in samples:
        ids = torch.tensor([sample], device=device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids, num_items_in_batch=predicted, use_cache=False).loss
        loss.backward()
    # GPT-2's checkpoint has no such prefix.
    return {name.removeprefix("transformer."): parameter.grad.cpu() for name, parameter in model.named_parameters()}


def gradient_error(found: Gradients, exact: Gradients) -> float:
    assert found.keys() == exact.keys()
    distance = math.hypot(*((found[name] - exact[name]).double().norm() for name in exact))
    return distance / math.hypot(*(gradient.double().norm() for gradient in exact.values()))


if __name__ == "__main__":
    main()
