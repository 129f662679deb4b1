"""The models that tests use, and transformers as their judge."""

import copy

import numpy as np
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"

TINY = {
    "llama": dict(
        vocab_size=203,
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=1024,
        tie_word_embeddings=True,
    ),
    "gpt2": dict(vocab_size=203, n_embd=96, n_layer=2, n_head=3, n_positions=512),
}

# Each further family, with options that are not its defaults.
_WINDOWED = TINY["llama"] | dict(pad_token_id=0, sliding_window=8, num_hidden_layers=3)
_SLIDING, _FULL = "sliding_attention", "full_attention"
LONGROPE = dict(rope_type="longrope", short_factor=[1, 1.1, 1.3, 2], long_factor=[1.5, 3, 9, 27], rope_theta=500.0)
TINY |= {
    "mistral": _WINDOWED | dict(tie_word_embeddings=False),
    "qwen2": _WINDOWED | dict(use_sliding_window=True, max_window_layers=1, head_dim=8),
    "qwen3": _WINDOWED
    | dict(use_sliding_window=True, layer_types=[_SLIDING, _FULL, _FULL], attention_bias=True, head_dim=24),
    "smollm3": _WINDOWED | dict(use_sliding_window=True, no_rope_layers=[1, 0, 1], mlp_bias=True),
    "phi3": _WINDOWED | dict(head_dim=8, rope_parameters=LONGROPE, original_max_position_embeddings=16),
    "gemma3_text": _WINDOWED
    | dict(
        layer_types=[_SLIDING, _FULL, _SLIDING],
        query_pre_attn_scalar=9,
        rope_parameters={
            _FULL: dict(rope_type="linear", factor=8.0, rope_theta=1e5),
            _SLIDING: dict(rope_type="default", rope_theta=90.0),
        },
    ),
}
FURTHER = list(TINY)[2:]


def save_tiny(folder, family, dtype=torch.float32, **changes):
    """Every parameter is random, biases and gains too, and large enough for a mistake to show."""
    config = transformers.AutoConfig.for_model(
        family, **copy.deepcopy(TINY[family] | changes), bos_token_id=1, eos_token_id=2
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_gain), 0.12)
    model.to(dtype).save_pretrained(folder)
    return folder


def judge(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def judged_logits(source, ids):
    with torch.no_grad():
        return judge(source)(torch.tensor([ids])).logits[0].numpy()


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 203, count).tolist()


def judged_loss(model, samples):
    """The mean over the whole step's predicted tokens."""
    losses = []
    for sample in samples:
        ids = torch.tensor(sample["ids"] if isinstance(sample, dict) else sample)
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1].float(), ids[1:], reduction="none")
        losses.append(each[torch.tensor(sample["loss_mask"][1:]).bool()] if isinstance(sample, dict) else each)
    return torch.cat(losses).mean()


def judged_gradients(model, samples, autocast=False):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = judged_loss(model, samples)
    loss.backward()
    return {name: each.grad.numpy().copy() for name, each in model.named_parameters() if each.requires_grad}


def whole_error(got, want):
    """Over all tensors together. Names may differ in a prefix, and in PEFT's name for the adapter."""
    got, want = (
        {name.removeprefix("transformer.").replace(".default", ""): x for name, x in each.items()}
        for each in (got, want)
    )
    assert got.keys() == want.keys() and all(got[name].shape == want[name].shape for name in want)
    errors, sizes = (
        sum(np.square(x, dtype=np.float64).sum() for x in each)
        for each in ((got[n] - want[n] for n in want), want.values())
    )
    return (errors / sizes) ** 0.5


def identical(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)
