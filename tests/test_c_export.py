"""Exports, linked into real C programs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models import SMOL, random_ids, relative_error, save_tiny

import castiron
from castiron import CastironError, Trainer, export_c
from castiron.backends.cpu.isa import usable_isas
from castiron.export.c import folder as writer
from castiron.export.c.handle import Error

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
needs_valgrind = pytest.mark.skipif(
    not shutil.which("valgrind") or "avx2" not in usable_isas(), reason="needs Valgrind"
)

IDS, OTHER = random_ids(150), random_ids(9, 1)
VALGRIND = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full", "--show-leak-kinds=all", "--fair-sched=yes"]


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def build(source, folder, compiler=("cc",), **options):
    export_c(source, folder, **options)
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-I.", *["-DTRAIN"] * options.get("train", False)]
    run(
        folder, *compiler, *flags, Path(__file__).parent / "c" / "drive.c", "model.o", "-lm", "-lpthread", "-o", "drive"
    )
    return folder


def drive(folder, *commands, under=()):
    """The errors of the commands, and the floats that they gave."""
    words = [f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}" for name, value in commands]
    codes = map(int, run(folder, *under, "./drive", "open=weights.bin", *words).split())
    return [list(Error)[-1 - code].name for code in codes if code], np.fromfile(folder / "out.bin", np.float32)


@pytest.fixture(scope="module")
def exported(llama, tmp_path_factory):
    return build(llama, tmp_path_factory.mktemp("c"), weights="q8_0", context=160, chunk_tokens=64)


@pytest.mark.parametrize(
    ("family", "weights", "isa"),
    [("llama", None, None), ("gpt2", "bf16", None), ("gemma3_text", "q4_0", None), ("qwen2", "q8_0", "avx2")],
)
def test_generation_has_the_bits_of_python(tmp_path, monkeypatch, family, weights, isa):
    if isa and isa not in usable_isas():
        pytest.skip(f"needs {isa}")
    source = save_tiny(tmp_path, family)
    folder = build(source, tmp_path / "c", weights=weights, isa=isa, chunk_tokens=64)
    monkeypatch.setenv("CASTIRON_ISA", isa or "")
    feeds = [("feed", IDS[:130]), ("feed", IDS[130:131]), ("skip", IDS[131:140]), ("feed", IDS[140:])]
    errors, logits = drive(folder, *feeds)
    assert not errors and np.array_equal(
        logits, castiron.load(source, weights=weights).logits(IDS)[[129, 130, 149]].ravel()
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", dict(seed=2**63 + 5)), ("mistral", dict(momentum=0.9, clip=None)), ("llama", dict(precision="f32"))],
)
def test_ten_training_steps_have_the_bits_of_python(tmp_path, family, options):
    source = save_tiny(tmp_path / "model", family, vocab_size=70000 if family == "llama" else 203)
    folder, trainer = (
        build(source, tmp_path / "c", train=True, **options),
        Trainer(source, optimizer="sgd", lr=0.05, **options),
    )
    samples = [random_ids(2 + 37 * step, step) for step in range(10)]
    expected = [trainer.step([each]) for each in samples] + [trainer.evaluate([IDS])]
    trainer.save(tmp_path / "tuned")
    logits = castiron.load(tmp_path / "tuned", weights=trainer.options.precision).logits(IDS)[-1]
    steps, reopening = [("step", each) for each in samples], [("save", "tuned.bin"), ("open", "tuned.bin")]
    errors, floats = drive(folder, *steps[:4], *reopening, ("skip", OTHER), *steps[4:], ("forward", IDS), ("feed", IDS))
    assert not errors and np.array_equal(floats, np.float32([*expected, *logits]))


def test_an_adapter_trains_on_several_samples_a_step(llama, tmp_path):
    first = Trainer(llama, lora_rank=4, lora_dropout=0.2, lr=0.01)
    first.step([IDS])
    first.save(adapter := tmp_path / "adapter")
    folder = build(adapter, tmp_path / "c", train=True, weights="q8_0", context=150)
    trainer = Trainer(adapter, optimizer="sgd", lr=0.5, weights="q8_0", micro_batch_tokens=150)
    trainer.step([IDS, OTHER])
    trainer.save(tmp_path / "tuned")
    passes = [("backward", [157, *each]) for each in (IDS, OTHER)]
    errors, logits = drive(folder, ("zero", 0), *passes, ("update", 0.5), ("feed", OTHER))
    assert not errors and np.array_equal(logits, castiron.load(tmp_path / "tuned", weights="q8_0").logits(OTHER)[-1])


def test_training_refuses_bad_input_and_keeps_its_weights(llama, tmp_path):
    folder, trainer = build(llama, tmp_path, train=True, context=20), Trainer(llama, optimizer="sgd", context=20)
    before, name = trainer.weights(), "model.layers.1.post_attention_layernorm.weight"
    trainer.step([OTHER])
    gradient = [("backward", [8, *OTHER]), ("gradient", 64)]
    bad = [("step", [5]), ("step", IDS), ("step", [5, 203]), ("update", "nan"), ("spoil", 0), ("step", OTHER)]
    errors, floats = drive(folder, *gradient, *bad, ("update", 1), ("gain", 64))
    assert errors == ["ARGUMENT", "CONTEXT", "TOKEN", "ARGUMENT", "NOT_FINITE", "NOT_FINITE"]
    assert np.array_equal(floats[:64], trainer.gradients()[name]) and np.array_equal(floats[65:], before[name][1:])


def test_refused_calls_change_nothing_and_models_keep_apart(llama, exported):
    model = castiron.load(llama, weights="q8_0")
    refused = [("feed", [5, 203]), ("feed", [-1]), ("feed", IDS), ("feed", []), ("save", "nowhere/x")]
    second = [("use", 1), ("feed", OTHER), ("open", "weights.bin"), ("feed", OTHER), ("use", 0)]
    ending = [("feed", IDS[20:] + IDS[:10]), ("feed", [1]), ("reset", 0), ("feed", OTHER)]
    errors, logits = drive(exported, ("skip", IDS[:20]), *refused, *second, *ending)
    assert errors == ["TOKEN", "TOKEN", "CONTEXT", "ARGUMENT", "FILE", "ARGUMENT", "CONTEXT"]
    assert np.array_equal(logits, np.ravel([model.logits(each)[-1] for each in (OTHER, IDS + IDS[:10], OTHER)]))


def test_a_wrong_or_cut_file_is_refused(llama, exported, tmp_path):
    whole = (exported / "weights.bin").read_bytes()
    export_c(llama, tmp_path / "other", weights="q8_0", context=160, chunk_tokens=64, random_weights=True)
    flipped = whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]
    files = [b"", b"GGUF" * 99, (tmp_path / "other/weights.bin").read_bytes(), whole[:-1], whole + b"0", flipped]
    for index, content in enumerate(files):
        (tmp_path / str(index)).write_bytes(content)
    errors, _ = drive(exported, *(("open", tmp_path / str(index)) for index in range(7)), ("open", tmp_path))
    assert errors == ["WRONG_WEIGHTS"] * 3 + ["DAMAGED_WEIGHTS"] * 3 + ["FILE", "WRONG_WEIGHTS"]


@needs_valgrind
@pytest.mark.parametrize("options", [dict(weights="q8_0"), dict(train=True, dropout=0.1)])
def test_valgrind_finds_nothing(tiny, tmp_path, options):
    training = [("step", IDS[:40]), ("forward", OTHER)] * ("train" in options)
    commands = [
        ("feed", IDS[:70]),
        ("feed", [5]),
        *training,
        ("save", "again.bin"),
        ("open", "model.h"),
        ("open", "again.bin"),
    ]
    errors, floats = drive(build(tiny, tmp_path, isa="avx2", context=80, **options), *commands, under=VALGRIND)
    assert errors == ["WRONG_WEIGHTS"] and np.isfinite(floats).all()


@needs_valgrind
def test_a_cpu_without_the_instructions_gets_an_error(llama, tmp_path, monkeypatch):
    """Valgrind's CPU has no AVX-512, and the export is made as if this one had none either."""
    usual = build(llama, tmp_path / "usual", isa="avx512", weights="bf16")
    monkeypatch.setattr(writer, "usable_isas", lambda: ["generic"])
    folder = build(llama, tmp_path / "crossed", isa="avx512", weights="bf16")
    assert (folder / "weights.bin").read_bytes() == (usual / "weights.bin").read_bytes()
    assert drive(folder, ("feed", OTHER), under=VALGRIND)[0] == ["CPU", "ARGUMENT"]


@pytest.mark.skipif(not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))), reason="needs qemu-user")
@pytest.mark.parametrize(
    ("isa", "cpu", "older"), [("neon", "neoverse-n1", "cortex-a72"), ("neon-bf16", "max", "neoverse-n1")]
)
@pytest.mark.parametrize("options", [dict(weights="q8_0"), dict(weights="q4_0"), dict(train=True, dropout=0.1)])
def test_an_export_for_aarch64_runs_under_qemu(llama, tmp_path, isa, cpu, older, options):
    commands = [("feed", IDS[:70]), ("feed", [5])] + [("step", IDS[:40]), ("step", OTHER)] * ("train" in options)
    native = drive(build(llama, tmp_path / "native", context=80, **options), *commands)[1]
    folder = build(llama, tmp_path / "arm", ("aarch64-linux-gnu-gcc", "-static"), isa=isa, context=80, **options)
    errors, floats = drive(folder, *commands, under=["qemu-aarch64", "-cpu", cpu])
    assert not errors and relative_error(floats[:406], native[:406]) < 0.03
    np.testing.assert_allclose(floats[406:], native[406:], rtol=2e-3)
    assert drive(folder, under=["qemu-aarch64", "-cpu", older])[0] == ["CPU"]


def test_two_exports_link_into_one_program_with_only_the_c_library(llama, gpt2, tmp_path):
    export_c(llama, tmp_path / "a", prefix="small", isa="generic", weights="f16")
    export_c(gpt2, tmp_path / "b", isa="generic", weights="bf16")
    (tmp_path / "both.c").write_text("""
        #include "a/model.h"
        #include "b/model.h"
        int main(void) {
            int32_t token = 5;
            return small_feed(small_open("a/weights.bin", 0), &token, 1, 0) || small_layers[0].bq != SIZE_MAX
                || castiron_feed(castiron_open("b/weights.bin", 1), &token, 1, 0) || castiron_layers[0].bq == SIZE_MAX;
        }""")
    run(tmp_path, "cc", "both.c", "a/model.o", "b/model.o", "-nodefaultlibs", "-lc", "-lm", "-lpthread")
    assert run(tmp_path, "./a.out") == ""


def test_two_models_may_save_to_one_path_at_once(exported):
    (exported / "race.c").write_text("""
        #include <pthread.h>
        #include "model.h"
        static void *save(void *model) { return castiron_save(model, "same.bin") ? model : 0; }
        int main(void) {
            void *first = castiron_open("weights.bin", 1), *second = castiron_open("weights.bin", 1), *failed;
            for (int round = 0; round < 30; round++) {
                pthread_t other;
                pthread_create(&other, 0, save, second);
                if (save(first) || pthread_join(other, &failed) || failed || !castiron_open("same.bin", 1))
                    return 1;
            }
        }""")
    run(exported, "cc", "race.c", "model.o", "-lpthread")
    assert run(exported, "./a.out") == "" and not list(exported.glob("*draft"))


def test_the_header_gives_the_offsets_of_the_plan(llama, exported):
    plan, header = castiron.load(llama, weights="q8_0", context=160).plan, (exported / "model.h").read_text()
    names = re.findall(r"size_t (\w+);", header[header.index("castiron_global_offsets;") :])
    prints = "".join(f'printf("%zu ", castiron_layers[1].{name});' for name in names)
    (exported / "offsets.c").write_text(f'#include <stdio.h>\n#include "model.h"\nint main(void) {{ {prints} }}')
    run(exported, "cc", "offsets.c", "model.o", "-lpthread")
    offsets, layer = dict(zip(names, map(int, run(exported, "./a.out").split()), strict=True)), plan.layers[1]
    assert offsets["bq"] == offsets["attn_probs"] == 2**64 - 1 and offsets["output"] == offsets["residual2"]
    assert (offsets["layer_start"], offsets["layer_end"]) == (layer.layer_start, layer.layer_end)
    assert all(offsets[name] == each.offset for name, each in layer.buffers.items() if each.spec.role == "weight")


def test_the_example_continues_a_real_text(tmp_path):
    command = [sys.executable, "-m", "castiron", "export", SMOL, "--format=c", "--weights=q8_0", f"--out={tmp_path}"]
    subprocess.run(command, check=True)
    run(tmp_path, "cc", "example.c", "model.o", "-lm", "-lpthread")
    done = castiron.load(SMOL, weights="q8_0").generate("Once upon a time", 32)
    assert run(tmp_path, "./a.out").split() == list(map(json.dumps, done.tokens))


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "exists"), (dict(isa="z80"), "no instruction set"), (dict(prefix="a*/"), "C name"), (dict(clip=2), "'clip'")],
)
def test_mistakes_are_explained(llama, exported, options, message):
    with pytest.raises(CastironError, match=message):
        export_c(llama, exported, **options)
