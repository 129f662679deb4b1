"""Prints how far logits and gradients on a GPU are from PyTorch's in f32, beside how far PyTorch's bf16 is."""

from pathlib import Path

import torch
import transformers

import castiron
from benchmarks.accuracy import FIRST_SAMPLE, TOKENS, gradient_error, our_gradients, pytorch_gradients
from benchmarks.checkpoints import SHAPE_1B, SHAPE_135M, SHAPE_GPT2
from benchmarks.table import print_cells, print_titles


def main() -> None:
    transformers.logging.disable_progress_bar()
    ids = torch.randint(49152, (TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
    columns = ["f32", "bf16", "PyTorch bf16"]
    print_titles([*columns, "q8_0"], first="Logits, relative error")
    for model in (SHAPE_135M, SHAPE_GPT2, SHAPE_1B):
        exact, theirs = (_pytorch_logits(model.folder(), ids, dtype) for dtype in (torch.float32, torch.bfloat16))
        ours = [castiron.load(model.folder(), "cuda", weights).logits(ids) for weights in ("f32", "bf16", "q8_0")]
        errors = [(torch.as_tensor(each) - exact).norm() / exact.norm() for each in (*ours[:2], theirs, ours[2])]
        print_cells([model.name, *(f"{error:.2e}" for error in errors)])
    print()
    print_titles(columns, first="Whole gradient, relative error")
    samples = [ids[:FIRST_SAMPLE], ids[FIRST_SAMPLE:]]
    for model in (SHAPE_135M, SHAPE_GPT2):
        exact, theirs = (pytorch_gradients(model.folder(), samples, autocast, "cuda") for autocast in (False, True))
        ours = [our_gradients(model.folder(), samples, precision, "cuda") for precision in ("f32", "bf16")]
        print_cells([model.name, *(f"{gradient_error(each, exact):.2e}" for each in (*ours, theirs))])


@torch.no_grad()
def _pytorch_logits(folder: Path, ids: list[int], dtype: torch.dtype) -> torch.Tensor:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="cuda")
    return model(torch.tensor([ids], device="cuda")).logits[0].float().cpu()


if __name__ == "__main__":
    main()
