"""The mask as the manual defines it, and PyTorch with those masks as the judge of training with dropout."""

import hashlib
import re
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from judges import dropout_mask
from models import GPT2, judge, judged_loss, random_ids, whole_error

from castiron import Trainer
from castiron.ir.philox import keep_threshold
from castiron.primitives import Draw

SEED = 0x1234_5678_9ABC_DEF0


def our_mask(rows, columns, rate, step=0, site=0, sample=0):
    key = np.array([SEED % 2**32, SEED >> 32, step], np.uint32)
    draw = Draw(keep_threshold(rate), site)
    return draw.kept(np.arange(rows), columns, draw.training_key(np.array([sample]), key))


@pytest.mark.parametrize("rate", [0, 0.01, 0.1, 0.5, 1])
def test_the_mask_is_the_manuals(rate):
    assert np.array_equal(our_mask(9, 70, rate, 3, 33, 5), dropout_mask((9, 70), rate, SEED, 3 << 32 | 33 << 20 | 5))


def test_the_mask_never_changes():
    assert hashlib.sha256(our_mask(9, 70, 0.1, 3, 33, 5).tobytes()).hexdigest()[:16] == "00f4ea4aa680780c"


def test_masks_are_unbiased_and_independent():
    mask = our_mask(1024, 1024, 0.1)
    assert mask.mean() == pytest.approx(0.9, abs=1.2e-3)  # Four deviations, as below.
    others = [np.roll(mask, 1, 0), np.roll(mask, 1, 1), np.roll(mask, 32, 1)]
    others += [our_mask(1024, 1024, 0.1, **{name: 1}) for name in ("step", "site", "sample")]
    assert all(abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 4 / 1024 for other in others)


SITES = {  # By the end of the name of a module that drops.
    "transformer.drop": None,
    "attn": 0,
    "resid_dropout": 1,
    "mlp.dropout": 2,
    **{
        f"{name}.lora_dropout.default": 3 + index for index, name in enumerate(["q_proj", "k_proj", "v_proj", "o_proj"])
    },
    **{f"{name}.lora_dropout.default": 7 + index for index, name in enumerate(["gate_proj", "up_proj", "down_proj"])},
    "c_attn.lora_dropout.default": 3,
    "attn.c_proj.lora_dropout.default": 6,
    "c_fc.lora_dropout.default": 8,
    "mlp.c_proj.lora_dropout.default": 9,
}


def gradients_with_our_masks(model, samples, rate, step):
    current = {}

    def drop(name, x):
        site = next(site for ending, site in SITES.items() if name.endswith(ending))
        number = 0 if site is None else 16 * (int(re.search(r"\.(\d+)\.", name)[1]) + 1) + site
        kept = dropout_mask(x.shape, rate, SEED, step << 32 | number << 20 | current["sample"])
        return x * torch.tensor(kept) * (65536 / round((1 - rate) * 65536))

    def attend(module, q, k, v, attention_mask, scaling=None, **_):
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = (q @ k.mT * scaling).masked_fill(torch.ones(q.shape[2], q.shape[2]).triu(1).bool(), -torch.inf)
        return (drop(f".{module.layer_idx}.attn", scores.softmax(-1)) @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("with_our_masks", attend)
    model.config._attn_implementation = "with_our_masks"
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout):
            module.forward = partial(drop, name)
    predicted = sum(len(sample) - 1 for sample in samples)
    for current["sample"], sample in enumerate(samples):
        (judged_loss(model, [sample]) * (len(sample) - 1) / predicted).backward()
    return {name: each.grad.numpy() for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_gradients_with_dropout_match_pytorch(tiny, tmp_path, lora_rank):
    samples = [random_ids(length, length) for length in (11, 270, 37)]
    trainer = Trainer(tiny, 512, precision="f32", dropout=0.2, lora_rank=lora_rank, seed=SEED, lr=0.01, guard=True)
    trainer.step(samples)
    trainer.save(tmp_path)
    trainer.step(samples)
    model = peft.PeftModel.from_pretrained(judge(tiny), tmp_path, is_trainable=True) if lora_rank else judge(tmp_path)
    assert whole_error(trainer.gradients(), gradients_with_our_masks(model, samples, 0.2, step=1)) < 1e-5


def test_the_real_gpt2_drops_at_its_configs_rates():
    samples = [random_ids(length, length) for length in (50, 13)]
    trainer = Trainer(GPT2, 128, precision="f32", optimizer="sgd", seed=SEED)
    trainer.step(samples)
    assert whole_error(trainer.gradients(), gradients_with_our_masks(judge(GPT2), samples, 0.1, step=0)) < 1e-3
