"""Greedy generation, as Castiron and as compiled PyTorch do it. Each side imports its libraries in its own process."""

import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.alternation import Timer
from benchmarks.checkpoints import Checkpoint


@dataclass(frozen=True)
class Generation:
    """With `new_tokens`, the time of so many steps after the first token. Without, the time to that token."""

    model: Checkpoint
    prompt_tokens: int
    new_tokens: int = 0
    batch: int = 1

    @property
    def tokens(self) -> int:
        return self.batch * (self.new_tokens or self.prompt_tokens)

    def prompts(self, vocab: int) -> list[list[int]]:
        return np.random.default_rng(0).integers(vocab, size=(self.batch, self.prompt_tokens)).tolist()


def load_ours(folder: Path, work: Generation, weights: str) -> Timer:
    import castiron

    room = dict(max_batch=work.batch, cache_tokens=max(8192, 256 * work.batch), prefix_cache=False)
    model = castiron.load(folder, "cuda", weights, **room)
    prompts = work.prompts(model.config.vocab)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        model.generate_batch(prompts, count, temperature=0, ignore_eos=True, speculate=False)
        return time.perf_counter() - start

    def timer() -> float:
        return seconds(work.new_tokens + 1) - (seconds(1) if work.new_tokens else 0)

    timer()
    return timer


def load_pytorch(folder: Path, work: Generation, device: str = "cuda") -> Timer:
    """A compiled step of transformers' model, with its argmax, replayed as a CUDA graph: no host work at all.

    The cache is static and no longer than the run needs. Decode attends to all of it, filled with random values:
    that is the same work as with a mask, and lets PyTorch take its fastest kernels.
    """
    import torch
    import transformers
    from torch.nn.functional import scaled_dot_product_attention

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    warnings.filterwarnings("ignore", "TensorFloat32")  # About RoPE's angles.
    length, fed = -(-(work.prompt_tokens + work.new_tokens) // 8) * 8, 1 if work.new_tokens else work.prompt_tokens
    positions = torch.arange(work.prompt_tokens, device=device)[-fed:].clone()

    def attend(module, q, k, v, mask, scaling, **_):
        keys, values = (
            module.cached_keys.index_copy_(2, positions, k),
            module.cached_values.index_copy_(2, positions, v),
        )
        seen = (keys, values) if work.new_tokens else (k, v)
        mixed = scaled_dot_product_attention(q, *seen, is_causal=not work.new_tokens, scale=scaling, enable_gqa=True)
        return mixed.transpose(1, 2), None

    transformers.AttentionInterface.register("static", attend)
    options = dict(dtype=torch.bfloat16, attn_implementation="static", device_map=device)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    shape = work.batch, model.config.num_key_value_heads, length, model.config.head_dim
    for layer in model.model.layers:
        for name in ("cached_keys", "cached_values"):
            layer.self_attn.register_buffer(name, torch.randn(shape, dtype=torch.bfloat16, device=device))
    ids = torch.tensor(work.prompts(model.config.vocab_size), device=device)[:, -fed:].clone()

    @torch.compile(fullgraph=True)
    def step() -> None:
        logits = model(ids, position_ids=positions[None], use_cache=False, logits_to_keep=1).logits
        ids[:, -1] = logits[:, -1].argmax(-1)
        positions.add_(bool(work.new_tokens))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()

    def timer() -> float:
        if work.new_tokens:
            positions.fill_(work.prompt_tokens)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(work.new_tokens or 1):
            graph.replay()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return timer
