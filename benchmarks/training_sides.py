"""One optimiser step, as Castiron and as PyTorch take it.

Each side imports its libraries only in its own process, so that neither counts in the other's memory.
"""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.alternation import Timer
from benchmarks.checkpoints import Checkpoint

_LR, _CLIP = 1e-4, 1.0
_NO_LABEL = -100


@dataclass(frozen=True)
class Step:
    """Both sides take the dropout rates from the model's config."""

    model: Checkpoint
    lengths: tuple[int, ...]  # Of the samples. They are the same in each step, so the peer compiles only once.
    lora_rank: int | None = None
    precision: str = "bf16"
    repeats: int = 1  # In each round, for work that is too brief to time once.
    device: str = "cpu"
    in_a_row: int = 1  # Steps in one timing, so that the host can prepare each while a GPU runs the one before.

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    def batches(self, vocab: int) -> Iterator[list[list[int]]]:
        """The same series for each side."""
        random = np.random.default_rng(0)
        while True:
            yield [random.integers(vocab, size=length).tolist() for length in self.lengths]


def load_ours(folder: Path, step: Step, threads: int, recompute: bool) -> Timer:
    import castiron

    work = dict(precision=step.precision, lora_rank=step.lora_rank, lr=_LR, clip=_CLIP, recompute=recompute)
    trainer = castiron.Trainer(folder, batch_tokens=step.tokens, device=step.device, threads=threads, **work)
    batches = step.batches(trainer.config.vocab)

    def timer() -> float:
        steps, done = list(islice(batches, step.in_a_row)), trainer.steps
        start = time.perf_counter()
        for samples in steps:
            trainer.step(samples)
        assert trainer.steps == done + len(steps)  # Reading this waits for the last update.
        return (time.perf_counter() - start) / len(steps)

    timer.device_bytes = trainer.plan.total_bytes
    return timer


def load_pytorch(folder: Path, step: Step, threads: int, mode: str | None) -> Timer:
    """`mode` is that of `torch.compile`, or None to run eagerly."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    mixed = step.precision == "bf16"
    dtype = torch.bfloat16 if mixed and step.lora_rank else torch.float32  # A frozen base needs no master copy.
    # Compiled, transformers always builds a mask, which costs SDPA its causal shortcut. Under a new name it gets none.
    transformers.AttentionInterface.register("causal", transformers.AttentionInterface()["sdpa"])
    attention = "causal" if len(set(step.lengths)) == 1 else "sdpa"  # Packed rows need the mask.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
    model.loss_type = "ForCausalLM"  # GPT-2 names none, and the warning about that splits the compiled graph.
    batches, tuning = step.batches(model.config.vocab_size), nullcontext
    if rank := step.lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
        # Or PEFT widens each adapter's input to f32, only for autocast to narrow it again.
        tuning = peft.helpers.disable_input_dtype_casting
    model.to(step.device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=_LR, weight_decay=0, fused=True)
    forward = torch.compile(model, mode=mode) if mode else model

    def timer() -> float:
        steps = [pack(samples) for samples in islice(batches, step.in_a_row)]
        steps = [{name: torch.tensor(rows, device=step.device) for name, rows in each.items()} for each in steps]
        with tuning(model):
            start = time.perf_counter()
            for inputs in steps:
                with torch.autocast(step.device, torch.bfloat16, enabled=mixed):
                    loss = forward(**inputs, use_cache=False).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(trained, _CLIP)
                optimizer.step()
                optimizer.zero_grad()
            torch.get_device_module(step.device).synchronize()
            return (time.perf_counter() - start) / len(steps)

    if step.device == "cuda":
        timer()  # Compiles, while the other sides do.
        torch.cuda.reset_peak_memory_stats()
        timer()
        timer.device_bytes = torch.cuda.max_memory_allocated()
    return timer


def pack(samples: list[list[int]]) -> dict[str, list[list[int]]]:
    """Inputs for transformers, which keeps the samples in a row apart where their positions restart.

    Rows are as long as the longest sample. That spares both the padding of a row for each sample, and the masked
    attention of one row for all.
    """
    width, rows = max(map(len, samples)), list[list[list[int]]]()
    for sample in sorted(samples, key=len, reverse=True):
        row = next((row for row in rows if sum(map(len, row)) + len(sample) <= width), None)
        if row is None:
            rows.append([sample])
        else:
            row.append(sample)

    def joined(parts: list[list[int]], padding: int) -> list[int]:
        values = [value for part in parts for value in part]
        return values + [padding] * (width - len(values))

    inputs = {
        "input_ids": [joined(row, 0) for row in rows],
        "labels": [joined([[_NO_LABEL, *sample[1:]] for sample in row], _NO_LABEL) for row in rows],
    }
    if len(rows) < len(samples):
        inputs["position_ids"] = [joined([list(range(len(sample))) for sample in row], 0) for row in rows]
    return inputs
