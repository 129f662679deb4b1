import functools
import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from models import (
    GPT2,
    SMOL,
    SMOL_360M,
    judge,
    judged_gradients,
    judged_logits,
    judged_loss,
    relative_error,
    save_tiny,
    whole_error,
)

import castiron
from castiron.checkpoints import locate

PROSE = (Path(__file__).parents[1] / "benchmarks" / "prose.txt").read_text()
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@functools.lru_cache(maxsize=1)
def judged(source):
    ids = castiron.load_tokenizer(source).encode(PROSE)[:512]
    return ids, judged_logits(source, ids)


@pytest.fixture(scope="module")
def smol():
    return castiron.load(SMOL)


@pytest.mark.parametrize("source", [GPT2, SMOL, SMOL_360M])
def test_f32_logits_match_transformers(source):
    ids, expected = judged(source)
    assert relative_error(castiron.load(source, weights="f32").logits(ids), expected) <= 1e-4


@pytest.mark.parametrize(("weights", "bound"), [("bf16", 0.001), ("q8_0", 0.004)])
def test_smaller_weights_stay_close(weights, bound):
    ids, expected = judged(SMOL_360M)
    logits = castiron.load(SMOL_360M, weights=weights).logits(ids)
    want, got = (torch.tensor(each).double().log_softmax(1) for each in (expected, logits))
    assert (want.exp() * (want - got)).sum(1).mean() <= bound


def test_a_chat_gets_its_answer(smol):
    done = smol.generate(QUESTION)
    assert (done.text, done.finish_reason) == ("The capital of France is Paris.", "stop")


def test_the_stream_joins_to_the_text(smol):
    settings = dict(prompt="Emoji and kanji: 🎉🙂 日本語 🚀", max_tokens=60, temperature=1.0, seed=3)
    pieces, done = list(smol.stream(**settings)), smol.generate(**settings)
    assert "".join(pieces) == done.text == smol.tokenizer.decode(done.tokens, skip_special_tokens=True)
    assert len(pieces) > 1 and not done.text.isascii()


def test_a_stop_string_ends_the_text_and_never_shows(smol):
    done = smol.generate(QUESTION, stop="ance is")
    assert (done.text, done.finish_reason, len(done.tokens)) == ("The capital of Fr", "stop", 5)
    assert "".join(smol.stream(QUESTION, stop=["Paris!", "xyz"], max_tokens=6)) == "The capital of France is Paris"


def test_spare_embedding_rows_are_never_drawn(tmp_path):
    save_tiny(tmp_path, "gpt2", vocab_size=100_000)
    shutil.copy(locate(GPT2) / "tokenizer.json", tmp_path)
    assert max(castiron.load(tmp_path).generate("Hi", 200, 5.0, ignore_eos=True).tokens) < 50257


def test_a_step_allocates_no_buffer(smol):
    smol.generate(PROSE[:50], 2)
    ids = smol.tokenizer.encode(PROSE)[100:400]
    tracemalloc.start()
    smol.generate(ids, 20, temperature=1.0, top_p=0.9)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 64 << 10  # Lists of ids. The smallest activation here is ten times that.


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_stays_within_the_plan():
    script = f"""
import castiron, json
model = castiron.load({SMOL_360M!r}, weights="q8_0")
model.generate(list(range(500)), 12, ignore_eos=True)
peak = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmHWM"))
untouched = len(model.plan.regions["state"]) * (1 - 512 / model.context)
print(json.dumps(peak - model.plan.total_bytes + untouched))"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) <= 300 << 20


@pytest.mark.parametrize("source", [GPT2, SMOL])
def test_gradients_match_pytorch(source):
    ids, model = castiron.load_tokenizer(source).encode(PROSE), judge(source)
    samples = [ids[:90], ids[300:337]]
    exact, autocast = (judged_gradients(model, samples, each) for each in (False, True))
    for precision, bound in (("f32", 1e-3), ("bf16", 1.25 * whole_error(autocast, exact))):
        trainer = castiron.Trainer(source, 128, precision=precision, dropout=0, optimizer="sgd")
        trainer.step(samples)
        assert whole_error(trainer.gradients(), exact) <= bound


@pytest.mark.parametrize("source", [GPT2, SMOL])
@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 0.01), ("adamw", 1e-4)])
def test_ten_losses_match_pytorch(source, optimizer, lr):
    ids, model = castiron.load_tokenizer(source).encode(PROSE), judge(source)
    trainer = castiron.Trainer(source, 128, precision="f32", dropout=0, optimizer=optimizer, lr=lr)
    theirs = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer](
        model.parameters(), lr, weight_decay=0, fused=True
    )
    for step in range(10):
        samples = [ids[10 * step :][:24]]
        theirs.zero_grad()
        (loss := judged_loss(model, samples)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        theirs.step()
        assert trainer.step(samples) == pytest.approx(loss.item(), rel=1e-3)
