import json

import numpy as np
import peft
import pytest
import torch
from models import judge, judged_gradients, random_ids, relative_error, whole_error
from safetensors.numpy import load_file, save_file

import castiron
from castiron import CastironError, Trainer

IDS, SAMPLES = random_ids(80), [random_ids(33, 1), random_ids(90, 2)]
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def peft_adapter(base, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(**dict(r=5, lora_alpha=7, init_lora_weights=False, target_modules="all-linear") | settings)
    model = peft.get_peft_model(judge(base), config).eval()
    model.save_pretrained(folder)
    return model


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.parametrize(
    "settings", [{}, dict(use_rslora=True, target_modules=None, layers_to_transform=None)], ids=str
)
def test_pefts_adapters_load(tiny, tmp_path, settings):
    expected = logits_of(peft_adapter(tiny, tmp_path, **settings))
    assert relative_error(castiron.load(tiny, adapter=tmp_path, guard=True).logits(IDS), expected) < 1e-5
    assert relative_error(castiron.load(tmp_path).logits(IDS), expected) < 1e-5
    assert relative_error(castiron.load(tiny).logits(IDS), expected) > 0.05
    assert relative_error(castiron.load(tmp_path, weights="q8_0").logits(IDS), expected) < 0.1


def test_an_adapters_gradients_match_pefts(tiny, tmp_path):
    expected = judged_gradients(peft_adapter(tiny, tmp_path), SAMPLES)
    for options, bound in [(dict(precision="f32"), 1e-5), ({}, 0.04), (dict(weights="q8_0"), 0.12)]:
        trainer = Trainer(tmp_path, 128, dropout=0, guard=True, **options)
        trainer.step(SAMPLES)
        assert whole_error(trainer.gradients(), expected) < bound


@pytest.mark.parametrize("targets", [None, "some"])
def test_peft_loads_what_we_train(tiny, tmp_path, targets):
    targets = targets and (["v_proj", "mlp.down_proj"] if "llama" in tiny.name else ["mlp.c_proj"])
    trainer = Trainer(tiny, 128, lora_rank=4, lora_targets=targets, lr=0.01, precision="f32")
    untouched = trainer.evaluate(SAMPLES)
    assert untouched == Trainer(tiny, 128, precision="f32").evaluate(SAMPLES)
    for _ in range(5):
        trainer.step(SAMPLES)
    assert trainer.evaluate(SAMPLES) < untouched - 0.3
    trainer.save(tmp_path)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert {name.replace(".default", "") for name in model.state_dict() if "lora" in name} == trainer.weights().keys()
    assert relative_error(castiron.load(tmp_path).logits(IDS), logits_of(model)) < 1e-5


def test_frozen_weights_get_no_gradient_and_no_state(llama):
    plan = Trainer(llama, 128, lora_rank=4, weights="q8_0").plan
    kept = [each for each in plan.buffers.values() if each.spec.role in ("grad", "state") and not each.alias_of]
    assert {each.name for each in kept if "_lora_" not in each.name} == {"steps_done"}
    assert len(kept) == 1 + 3 * 2 * 7 * 2 and str(plan.layers[0].wq.spec.dtype) == "q8_0"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(use_dora=True), "use_dora"),
        (dict(bias="all"), "bias to 'all'"),
        (dict(modules_to_save=["lm_head"]), "modules_to_save"),
        (dict(rank_pattern={"q_proj": 2}), "rank_pattern"),
        (dict(init_lora_weights="pissa"), "changed base model"),
        (dict(invented_later=3), "invented_later"),
        (dict(peft_type="IA3"), "peft_type to 'IA3'"),
        (dict(r=6), r"has shape \[5, 64\], and adapter_config.json calls for \[6, 64\]"),
        (dict(base_model_name_or_path=None), "base_model_name_or_path"),
    ],
)
def test_an_adapter_that_we_cannot_honour_is_refused(llama, tmp_path, changes, message):
    peft_adapter(llama, tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(CastironError, match=message):
        castiron.load(tmp_path)


def test_an_adapter_with_wrong_tensors_is_refused(llama, gpt2, tmp_path):
    peft_adapter(llama, tmp_path)
    with pytest.raises(CastironError, match="never reads"):
        castiron.load(gpt2, adapter=tmp_path)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({name: np.array(each) for name, each in tensors.items() if "1.mlp.up_proj.lora_B" not in name}, path)
    with pytest.raises(CastironError, match=r"only one of the two matrices for layers\.1\.mlp_up_w"):
        castiron.load(tmp_path)


@pytest.mark.parametrize("isa", ["", "generic"])
def test_rank_one_stays_within_its_buffers(llama, monkeypatch, isa):
    monkeypatch.setenv("CASTIRON_ISA", isa)
    trainer = Trainer(llama, 128, lora_rank=1, lr=0.01, guard=True)
    assert trainer.step(SAMPLES) > trainer.step(SAMPLES)


def test_an_adapter_adds_within_its_layers_kernel_in_both_directions(llama):
    buffers = Trainer(llama, 128, lora_rank=4, device="reference").plan.buffers
    for name in ("mlp_down_out_product", "mlp_down_w_lora_out", "mlp_down_w_lora_hidden.back2"):
        assert buffers[f"layers.1.{name}"].absorbed_by
