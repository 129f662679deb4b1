"""GGUF files: as llama.cpp's converter lays them out, damaged, trained on and exported."""

import json
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from cases import BLOCKS, random_blocks
from models import LONGROPE, SMOL, judged_logits, random_ids, relative_error, save_tiny
from safetensors.numpy import load_file, save_file

import castiron
from castiron import CastironError, Trainer, export_gguf

IDS = random_ids(40)
KINDS = gguf.GGMLQuantizationType
KEYS = {"context_length": 1024, "block_count": 2, "attention.head_count": 8, "attention.head_count_kv": 2}


def convert(folder, path, kinds={}, keys={}, change=lambda tensors: None, **splitting):  # noqa: B006
    """Writes a Llama or a Qwen2 with the `gguf` library alone. Tensors that `kinds` names become random blocks, in the
    folder too."""
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    family, size, tensors = config["model_type"], config["head_dim"], {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 2)
    for name, values in weights.items():
        renamed = names.get_name(name, (".weight", ".bias"))
        if kind := kinds.get(renamed.split(".")[-2]):
            values = random_blocks(kind, values.shape, np.random.default_rng(len(tensors))).view(np.uint8)
            weights[name] = gguf.dequantize(values, KINDS[kind.upper()])
        if family == "llama" and renamed.split(".")[-2] in ("attn_q", "attn_k"):
            values = values.reshape(-1, 2, size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        tensors[renamed] = values, KINDS[(kind or "f32").upper()]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    change(tensors)
    writer = gguf.GGUFWriter(path, family, **splitting)
    own = {"embedding_length": config["hidden_size"], "feed_forward_length": config["intermediate_size"]}
    own |= {"attention.key_length": size, "attention.layer_norm_rms_epsilon": 1e-6}
    for key, value in (KEYS | own | keys).items():
        writer.add_key_value(f"{family}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, (values, kind) in tensors.items():
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def plain(edited, tmp_path):
    return lambda **options: convert(edited(), tmp_path / "model.gguf", **options)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file with nearly every format in it, and the same weights as a folder."""
    folder = save_tiny(
        tmp_path_factory.mktemp("mixed"),
        "llama",
        hidden_size=256,
        intermediate_size=512,
        head_dim=32,
        tie_word_embeddings=False,
    )
    modules = ["token_embd", "output", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    return convert(folder, folder / "mixed.gguf", dict(zip(modules, BLOCKS[::-1], strict=True))), folder


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", dict(attention_bias=True)), ("qwen2", dict(use_sliding_window=False, num_hidden_layers=2))],
)
def test_rows_are_reordered_for_llama_and_not_for_qwen(tmp_path, family, changes):
    folder = save_tiny(tmp_path, family, **changes)
    model = castiron.load(convert(folder, tmp_path / "model.gguf"), guard=True)
    assert relative_error(model.logits(IDS), judged_logits(folder, IDS)) < 1e-5


def test_every_tensor_keeps_its_own_format_and_size(mixed):
    path, folder = mixed
    model, want = castiron.load(path, guard=True), judged_logits(folder, IDS)
    assert {str(each.spec.dtype) for each in model.plan.buffers.values()} >= set(BLOCKS)
    assert model.plan.layers[0].wq.bytes == next(x.n_bytes for x in gguf.GGUFReader(path).tensors if "attn_q" in x.name)
    assert relative_error(model.logits(IDS), want) < 0.05
    assert np.array_equal(castiron.load(path, chunk_tokens=1, threads=1).logits(IDS), model.logits(IDS))
    assert relative_error(castiron.load(path, weights="f32").logits(IDS), want) < 1e-4


def test_a_split_file_is_read_from_any_part(plain, llama, tmp_path):
    plain(split_max_tensors=8)
    parts = sorted(tmp_path.glob("*-of-00003.gguf"))
    assert relative_error(castiron.load(parts[1]).logits(IDS), judged_logits(llama, IDS)) < 1e-5
    with pytest.raises(CastironError, match="being read"):
        export_gguf(parts[0], parts[1], overwrite=True)
    parts[2].unlink()
    with pytest.raises(CastironError, match="00003-of-00003"):
        castiron.load(parts[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(change=lambda all: all.update({"blk.0.extra.weight": all["output_norm.weight"]})), "blk.0.extra.weight"),
        (dict(change=lambda all: all.pop("blk.1.ffn_up.weight")), "lacks the tensor blk.1.ffn_up.weight"),
        (
            dict(change=lambda all: all.update({"blk.0.attn_v.weight": (np.zeros((32, 34), np.uint8), KINDS.MXFP4)})),
            "MXFP4",
        ),
        (dict(keys={"feed_forward_length": 192}), r"ffn_gate.weight has shape \[160, 64\]"),
        (dict(keys={"block_count": 2**30}), "block_count"),
        (dict(keys={"attention.head_count": "eight"}), "head_count"),
        (dict(keys={"expert_count": 8}), "expert_count"),
        (dict(keys={"rope.dimension_count": 8}), "dimension_count"),
        (dict(keys={"rope.scaling.type": "dynamic"}), "dynamic"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(plain, options, message):
    with pytest.raises(CastironError, match=message):
        castiron.load(plain(**options))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF"),
        (lambda data: data[:100], "runs past the file"),
        (lambda data: data[:-40], "past the file"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "limit"),
        (lambda data: data[:24] + struct.pack("<Q", 2**63) + data[32:], "runs past"),
        (lambda data: data[:52] + struct.pack("<IIQ", 9, 8, 2**40) + data[68:], "strings"),
        (lambda data: data[:52] + struct.pack("<IIQ", 9, 4, 2**62) + data[68:], "runs past"),
        (lambda data: data.replace(b"llama", b"mamba"), "mamba"),
    ],
)
def test_a_damaged_header_is_refused(plain, damage, message):
    path = plain()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CastironError, match=message):
        castiron.load(path)


def test_no_byte_of_a_header_can_do_more_than_raise_our_error(plain):
    path, refused = plain(), 0
    data, random = path.read_bytes(), np.random.default_rng(0)
    for place in random.permutation(gguf.GGUFReader(path).data_offset)[:400]:
        path.write_bytes(data[:place] + bytes([random.choice([0, 1, 9, 127, 255])]) + data[place + 1 :])
        try:
            castiron.load(path, "reference")
        except CastironError:
            refused += 1
    assert refused > 200


def test_lora_trains_on_the_stored_blocks_resumes_and_is_merged_on_export(mixed, tmp_path):
    path, _ = mixed
    trainer = Trainer(path, 64, lora_rank=4, lr=3e-3, lora_targets=["q_proj", "k_proj", "down_proj"])
    assert str(trainer.plan.layers[0].wq.spec.dtype) == "q5_k"
    losses = [trainer.step([IDS]) for _ in range(6)]
    trainer.save(tmp_path / "tuned")
    assert losses[-1] < losses[0] - 0.2 and Trainer.resume(tmp_path / "tuned").step([IDS]) == trainer.step([IDS])

    export_gguf(tmp_path / "tuned", tmp_path / "tuned.gguf")
    kinds = {each.name: each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "tuned.gguf").tensors}
    assert (kinds["blk.0.attn_q.weight"], kinds["blk.0.attn_v.weight"]) == ("F16", "Q5_1")
    base, tuned, merged = (
        castiron.load(x, weights="f32").logits(IDS) for x in (path, tmp_path / "tuned", tmp_path / "tuned.gguf")
    )
    assert relative_error(merged, tuned) < 0.01 < 0.1 < relative_error(base, tuned)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "llama",
            dict(
                rope_parameters=dict(
                    rope_type="llama3",
                    factor=8.0,
                    low_freq_factor=1,
                    high_freq_factor=4,
                    original_max_position_embeddings=64,
                )
            ),
        ),
        ("llama", dict(rope_parameters=LONGROPE, head_dim=8, original_max_position_embeddings=16)),
        ("gpt2", {}),
        ("mistral", dict(sliding_window=64)),
        (
            "qwen2",
            dict(
                use_sliding_window=False,
                rope_parameters=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=256),
            ),
        ),
        ("qwen3", dict(use_sliding_window=False, layer_types=None, attention_bias=False)),
        ("smollm3", dict(use_sliding_window=False, no_rope_layers=None, num_hidden_layers=4, mlp_bias=False)),
        ("phi3", dict(sliding_window=None)),
        ("gemma3_text", dict(query_pre_attn_scalar=16)),
    ],
)
def test_every_family_comes_back_from_gguf_and_on_to_transformers(tmp_path, family, changes):
    want = judged_logits(folder := save_tiny(tmp_path / "model", family, **changes), IDS)
    assert export_gguf(folder, tmp_path / "model.gguf") == (
        64 if family == "mistral" else 512 if family == "gpt2" else 1024
    )
    assert relative_error(castiron.load(tmp_path / "model.gguf").logits(IDS), want) < 1e-5
    Trainer(tmp_path / "model.gguf", 64).save(tmp_path / "again")
    assert relative_error(judged_logits(tmp_path / "again", IDS), want) < 1e-5


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", dict(hidden_act="gelu"), "activation"),
        ("gemma3_text", {}, "attention scale"),
        ("qwen3", {}, "biases"),
        ("phi3", dict(hidden_size=96, rope_parameters=None), "head size"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_not_exported(tmp_path, family, changes, message):
    with pytest.raises(CastironError, match=message):
        export_gguf(save_tiny(tmp_path, family, **changes), tmp_path / "model.gguf")
    assert not list(tmp_path.glob("*.gguf*"))


def test_sampling_defaults_and_a_tokenizer_are_never_lost_in_silence(edited, tmp_path):
    (edited() / "generation_config.json").write_text(json.dumps(dict(do_sample=True, top_k=5)))
    export_gguf(tmp_path / "model", tmp_path / "sampling.gguf")
    first, second = (castiron.load(tmp_path / each) for each in ("model", "sampling.gguf"))
    assert (
        first.generate(IDS, 9, seed=1).tokens
        == second.generate(IDS, 9, seed=1).tokens
        != second.generate(IDS, 9, 0).tokens
    )
    (tmp_path / "model" / "tokenizer.model").touch()
    with pytest.raises(CastironError, match=r"tokenizer\.json is missing"):
        export_gguf(tmp_path / "model", tmp_path / "mute.gguf")


def test_a_real_model_is_exported_and_chats_from_the_file_alone(tmp_path):
    def cli(*arguments):
        return subprocess.run([sys.executable, "-m", "castiron", *arguments], capture_output=True, text=True)

    export = "export", SMOL, "--format", "gguf", "--out", tmp_path / "smol.gguf", "--weights", "q8_0"
    assert "Wrote" in cli(*export).stderr
    assert "Paris" in cli("run", tmp_path / "smol.gguf", "What is the capital of France?").stdout
    assert "exists" in cli(*export).stderr
