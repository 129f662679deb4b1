"""Hugging Face transformers on PyTorch, through `generate`."""

import os
import sys
import time
from contextlib import nullcontext
from functools import partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

from benchmarks.alternation import Setup, Timer, isolated, time_first_byte
from benchmarks.cases import Case, Start, Throughput

NAME = "transformers"

_DTYPES = {"f32": "float32", "bf16": "bfloat16"}

# A script of its own, so that the timed process imports nothing of ours.
_FIRST_TOKEN = """
import sys
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

source, question, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source, dtype="auto")
chat = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1:]), flush=True)
"""


def version() -> str:
    return f"{metadata.version('transformers')} (torch {metadata.version('torch')})"


def setups(case: Case, threads: int) -> list[Setup]:
    folder = case.model.folder()
    if isinstance(case, Start):
        command = [sys.executable, "-c", _FIRST_TOKEN, str(folder), case.question, str(threads)]
        return [nullcontext(partial(time_first_byte, command, {**os.environ, "HF_HUB_OFFLINE": "1"}))]
    return [isolated(_load, folder, case, threads, repeats=case.repeats)] if case.weights in _DTYPES else []


def _load(folder: Path, case: Throughput, threads: int) -> Timer:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, _DTYPES[case.weights]), attn_implementation="sdpa"
    )
    model.generation_config.eos_token_id = None
    prompts = case.prompts()

    @torch.inference_mode()
    def timer() -> float:
        ids, marks = torch.tensor([next(prompts)]), list[float]()
        # A streamer is handed the prompt, then each new token.
        clock = SimpleNamespace(put=lambda _: marks.append(time.perf_counter()), end=lambda: None)
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, max_new_tokens=case.new_tokens + 1, do_sample=False, streamer=clock)
        assert len(marks) == case.new_tokens + 2
        return marks[-1] - marks[1 if case.new_tokens else 0]

    return timer
