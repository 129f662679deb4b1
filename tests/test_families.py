"""Tiny random models against transformers, and checkpoints as they come."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from models import (
    FURTHER,
    TINY,
    judge,
    judged_gradients,
    judged_logits,
    random_ids,
    relative_error,
    save_tiny,
    whole_error,
)
from safetensors.torch import load_file, save_file

import castiron
from castiron import CastironError

IDS = random_ids(150)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TRAINED = {"original_max_position_embeddings": 64}


def error_of(folder, **options):
    return relative_error(castiron.load(folder, guard=True, **options).logits(IDS), judged_logits(folder, IDS))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=False, hidden_act="gelu")),
        ("llama", dict(hidden_size=60, num_attention_heads=3, num_key_value_heads=1, head_dim=26, rms_norm_eps=0.01)),
        ("gpt2", {}),
        ("gpt2", dict(n_embd=45, n_head=5, n_inner=77, scale_attn_by_inverse_layer_idx=True)),
        ("gpt2", dict(scale_attn_weights=False, activation_function="relu", tie_word_embeddings=False)),
        *((family, {}) for family in FURTHER),
        ("qwen2", dict(use_sliding_window=False)),
        ("qwen3", dict(head_dim=6, num_key_value_heads=1)),
        ("mistral", dict(sliding_window=None)),
    ],
)
def test_logits_match_transformers(tmp_path, family, changes, device):
    assert error_of(save_tiny(tmp_path, family, **changes), device=device) < 1e-5


@pytest.mark.parametrize("family", FURTHER)
def test_gradients_match_transformers(tmp_path, family):
    folder, samples = save_tiny(tmp_path, family), [random_ids(70), random_ids(19, 1)]
    trainer = castiron.Trainer(folder, 128, precision="f32", guard=True)
    trainer.step(samples)
    got, want = trainer.gradients(), judged_gradients(judge(folder), samples)
    assert whole_error(got, want) < 1e-5
    assert max(relative_error(got[name], want[name]) for name in want if "norm" in name) < 1e-4


@pytest.mark.parametrize(("window", "length"), [(8, 5), (300, 600)])
def test_decoding_across_a_windows_edge_equals_a_full_recompute(tmp_path, window, length):
    folder = save_tiny(tmp_path, "mistral", sliding_window=window)
    ids = random_ids(length + 8)
    whole, stepwise = (castiron.load(folder, chunk_tokens=size, threads=2).logits(ids) for size in (512, 1))
    assert np.array_equal(whole, stepwise) and relative_error(whole, judged_logits(folder, ids)) < 1e-5


def test_longropes_factors_follow_the_context(tmp_path):
    folder = save_tiny(tmp_path, "phi3")
    short, long = (castiron.load(folder, context=context).logits(IDS[:16]) for context in (16, 17))
    assert relative_error(short, judged_logits(folder, IDS[:16])) < 1e-5
    assert relative_error(long, judged_logits(folder, IDS[:17])[:16]) < 1e-5 < relative_error(long, short)


def test_gemmas_older_config_reads_the_same(tmp_path):
    path = save_tiny(tmp_path, "gemma3_text") / "config.json"
    config, want = json.loads(path.read_text()), judged_logits(tmp_path, IDS)
    del config["rope_parameters"], config["layer_types"]
    older = dict(rope_theta=1e5, rope_local_base_freq=90.0, rope_scaling=dict(rope_type="linear", factor=8.0))
    path.write_text(json.dumps(config | older | dict(sliding_window_pattern=2)))
    assert relative_error(castiron.load(tmp_path).logits(IDS), want) < 1e-5


def test_gemma_with_a_vision_tower_runs_and_trains_on_text(tmp_path):
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=16)
    config = transformers.Gemma3Config(text_config=TINY["gemma3_text"], vision_config=vision, mm_tokens_per_image=1)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "both")
    assert error_of(tmp_path / "both") < 1e-5
    trainer = castiron.Trainer(tmp_path / "both", 64, lora_rank=2, lr=0.02)
    trainer.step([IDS[:20]])
    trainer.save(tmp_path / "adapter")
    tuned = peft.PeftModel.from_pretrained(judge(tmp_path / "both"), tmp_path / "adapter")(torch.tensor([IDS])).logits
    assert relative_error(castiron.load(tmp_path / "adapter").logits(IDS), tuned[0].detach().numpy()) < 1e-5
    castiron.Trainer(tmp_path / "both", 64).save(tmp_path / "text")
    assert relative_error(judged_logits(tmp_path / "text", IDS), judged_logits(tmp_path / "both", IDS)) < 1e-5


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_gemmas_residual_stream_may_pass_the_range_of_f16(tmp_path, device):
    folder = save_tiny(tmp_path, "gemma3_text", num_hidden_layers=1, layer_types=["sliding_attention"])
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.post_attention_layernorm.weight"].mul_(1e5))
    assert relative_error(castiron.load(folder, device, "f16").logits(IDS[:9]), judged_logits(folder, IDS[:9])) < 0.02


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("weights", "bound"), [("q4_0", 0.4), ("bf16", 0.02), ("f16", 0.01), ("q8_0", 0.05)])
def test_weights_convert_while_loading(tmp_path, family, weights, bound):
    assert 1e-5 < error_of(save_tiny(tmp_path, family), weights=weights) < bound


@pytest.mark.parametrize(("stored", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
def test_stored_types_are_kept_unless_asked(tmp_path, stored, name):
    folder = save_tiny(tmp_path, "llama", stored)
    kept, widened = (castiron.load(folder, weights=weights).plan.layers[0] for weights in (None, "f32"))
    assert [str(each.spec.dtype) for each in (kept.wq, kept.k_cache)] == [name, "bf16"]
    assert [str(each.spec.dtype) for each in (widened.wq, widened.k_cache)] == ["f32", "f32"]
    assert error_of(folder, weights="f32") < 1e-5


def test_rows_that_hold_no_whole_blocks_stay_as_stored(tmp_path):
    folder = save_tiny(tmp_path, "llama", intermediate_size=100)
    layer = castiron.load(folder, weights="q8_0").plan.layers[0]
    assert [str(each.spec.dtype) for each in (layer.mlp_up_w, layer.mlp_down_w)] == ["q8_0", "f32"]
    assert error_of(folder, weights="q8_0") < 0.05


@pytest.mark.parametrize(
    "changes",
    [
        dict(rope_parameters={"rope_theta": 500_000}),
        dict(rope_parameters=None, rope_theta=300.0),
        dict(rope_parameters=None, rope_scaling={"type": "linear", "factor": 4.0}),
        dict(
            rope_parameters={
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1,
                "high_freq_factor": 4,
                **TRAINED,
            }
        ),
        dict(rope_parameters={"rope_type": "yarn", "factor": 16.0, **TRAINED}),
        dict(rope_scaling={"type": "yarn", "factor": 4.0, "truncate": False, "mscale": 1, "mscale_all_dim": 0.5}),
        dict(sliding_window=8, use_sliding_window=False),
    ],
)
def test_rope_and_other_options_are_read_in_every_layout(edited, changes):
    assert error_of(edited(**changes)) < 1e-5


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].flip(0)}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
        lambda tensors: tensors.update({name.removeprefix("model."): tensors.pop(name) for name in list(tensors)}),
    ],
    ids=["head alone", "both", "both, unequal", "stored constants", "no prefix"],
)
def test_tied_checkpoints_load_in_every_form(edited, change):
    assert error_of(edit_tensors(edited(), change)) < 1e-5


def test_an_optional_buffer_may_be_missing(tmp_path):
    folder = save_tiny(tmp_path, "llama", attention_bias=True)
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.1.self_attn.o_proj.bias"))
    assert [layer.bo is None for layer in castiron.load(folder).plan.layers] == [False, True]
    assert error_of(folder) < 1e-5


def test_a_config_with_a_byte_order_mark_reads_the_same(edited):
    path = edited() / "config.json"
    path.write_bytes(json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert castiron.load(path.parent).config.head_dim == 16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="mamba"), "model_type to 'mamba'.*gpt2, llama"),
        (dict(hidden_act="xielu"), "hidden_act to 'xielu'"),
        (dict(rope_parameters={"rope_type": "dynamic", "factor": 2}), "rope_type to 'dynamic'"),
        (dict(rope_scaling={"type": "linear"}), "lacks factor"),
        (dict(rope_scaling={"factor": 4.0}), "lacks rope_type"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(sliding_window=8), "sliding_window"),
        (dict(quantization_config={"quant_method": "awq"}), "quantization_config"),
        (dict(auto_map={"AutoModelForCausalLM": "mine.Model"}), "auto_map"),
        (dict(hidden_size="64"), "hidden_size to '64'"),
        (dict(hidden_size=None), "lacks hidden_size"),
        (dict(num_hidden_layers=10**9), "num_hidden_layers.*1 to 1,024"),
        (dict(num_key_value_heads=3), "8 heads, which 3 key heads cannot share"),
        (dict(intermediate_size=192), r"gate_proj.weight has shape \[160, 64\].*\[192, 64\]"),
        (dict(num_hidden_layers=3), "lacks the tensor layers.2"),
        (dict(num_hidden_layers=1), "holds model.layers.1.* never reads"),
        (dict(tie_word_embeddings=False), "lacks the tensor lm_head.weight"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(edited, changes, message):
    with pytest.raises(CastironError, match=message):
        castiron.load(edited(**changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(weights="q3"), "weights must be one of"),
        (dict(device="tpu"), "no device 'tpu'"),
        (dict(threads=0), "threads must be"),
        (dict(context=1025), "context must be.* to 1,024"),
        (dict(context=512, cache_tokens=100), "too few for one context"),
        (dict(cache_tokens=2**30), "needs .* GiB of memory.* is available"),
        (dict(contxt=5), "no option 'contxt'"),
    ],
)
def test_bad_options_are_refused(llama, options, message):
    with pytest.raises(CastironError, match=message):
        castiron.load(llama, **options)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(edited, name):
    path = edited() / name
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CastironError, match=name):
        castiron.load(path.parent)
    path.unlink()
    with pytest.raises(CastironError, match=name):
        castiron.load(path.parent)


def test_weights_that_hold_nan_give_an_error_instead_of_text(edited):
    folder = edit_tensors(edited(), lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3].fill_(torch.nan))
    for weights in ("f32", "bf16", "q8_0"):
        with pytest.raises(CastironError, match="not finite"):
            castiron.load(folder, weights=weights).generate(IDS, temperature=1, top_p=0.5)
