import json
import math
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from models import SMOL, judge, judged_loss, save_tiny
from test_cli import cli

from castiron.checkpoints import locate

EXAMPLE = Path(__file__).parents[1] / "examples" / "lighthouse.jsonl"


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """A tiny GPT-2, which has dropout, with SmolLM2's tokenizer and template."""
    folder = save_tiny(tmp_path_factory.mktemp("chatty"), "gpt2", vocab_size=49152, n_embd=32, n_head=2)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate(SMOL) / name, folder)
    return folder


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def test_the_example_is_learned_with_default_settings(tmp_path):
    assert cli("train", SMOL, EXAMPLE, "--out", tmp_path).returncode == 0
    assert "violet" in cli("run", tmp_path, "What colour is the Skerry Point lighthouse?").stdout
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
    assert ElementTree.parse(tmp_path / "loss.svg").find("{*}polyline") is not None
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("flags", [[], ["--lora", 4]], ids=["full", "lora"])
def test_a_run_that_is_stopped_and_killed_ends_as_an_unbroken_one(chatty, tmp_path, flags):
    arguments = ["train", chatty, EXAMPLE, "--steps", 60, "--held-out", 0.1, "--lr", 0.01, *flags, "--out"]
    unbroken, out = tmp_path / "unbroken", tmp_path / "broken"
    assert cli(*arguments, unbroken).returncode == 0

    for stop, step, extra in [
        (signal.SIGKILL, 2, []),
        (signal.SIGINT, 9, []),
        (signal.SIGHUP, 20, []),
        (signal.SIGKILL, 30, ["--save-every", 0]),
    ]:
        command = [sys.executable, "-m", "castiron", *map(str, [*arguments, out, "--resume", *extra])]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            log = out / "metrics.jsonl"
            while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= step):
                time.sleep(0.002)
            process.send_signal(stop)
            said = process.stderr.read()
        assert stop == signal.SIGKILL or process.returncode == 0 or "repeat the command with --resume" in said
    assert cli("train", chatty, EXAMPLE, "--out", out, "--resume").returncode == 0

    name = "adapter_model.safetensors" if flags else "model.safetensors"
    first, second = ((each / name).read_bytes() for each in (unbroken, out))
    assert first[8 + int.from_bytes(first[:8], "little") :] == second[8 + int.from_bytes(second[:8], "little") :]
    first, second = ([record | {"seconds": 0} for record in metrics(each)] for each in (unbroken, out))
    assert first == second and [record["step"] for record in first] == list(range(1, 61))
    assert first[-1]["epoch"] > 1 and first[-1]["held_out_loss"] < first[5]["held_out_loss"]
    assert cli("run", out, "Hi", "--max-tokens", 3).returncode == 0


def test_mistakes_stop_a_run_before_it_starts(chatty, tmp_path):
    def refused(*arguments, data=EXAMPLE):
        done = cli("train", chatty, data, "--out", out, *arguments)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        return done.stderr

    out, other = tmp_path / "out", tmp_path / "other.jsonl"
    other.write_text(EXAMPLE.read_text().replace("violet", "green"))
    assert re.search(r"line 1\b.* 40\b", refused("--context", 40))
    assert "needs at least" in refused("--memory", "1M")
    assert not out.exists()
    assert cli("train", chatty, EXAMPLE, "--out", out, "--steps", 2, "--lr", 0.01).returncode == 0
    assert "holds other work" in refused()
    assert "began with --lr 0.01" in refused("--resume", "--lr", 0.02)
    assert "not the data" in refused("--resume", data=other)
    assert "at step 2 already" in refused("--resume", "--steps", 1)
    diverging = cli(
        "train", chatty, EXAMPLE, "--out", out, "--overwrite", "--lr", 1000, "--optimizer", "sgd", "--clip", 0
    )
    assert "left as they were" in diverging.stderr
    assert cli("train", f"{chatty}/", EXAMPLE, "--out", out, "--resume", "--steps", 3, "--seed", 0).returncode == 0
    assert len(metrics(out)) == 3
    skipping = cli(
        "train", chatty, EXAMPLE, "--out", out, "--overwrite", "--steps", 1, "--context", 60, "--too-long", "skip"
    )
    assert "Skipped, as too long" in skipping.stderr and len(metrics(out)) == 1


def test_eval_prints_the_loss_that_pytorch_gives(chatty, tmp_path):
    text, path = "The lamp turns twice a minute, and the keeper winds it at dusk.", tmp_path / "text.txt"
    path.write_text(text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chatty)
    with torch.no_grad():
        expected = judged_loss(judge(chatty), [[*tokenizer.encode(text), tokenizer.eos_token_id]]).item()
    loss, perplexity = map(
        float, re.fullmatch(r"loss (.*)\nperplexity (.*)\n", cli("eval", chatty, path).stdout).groups()
    )
    assert (loss, perplexity) == pytest.approx((expected, math.exp(expected)), rel=1e-4)


def test_plan_and_bench_know_training(llama):
    plan = json.loads(cli("plan", llama, "--train", "--json", "--batch-tokens", 300).stdout)
    assert (plan["micro_batch_tokens"], plan["recompute"]) == (300, False)
    assert {each["role"] for each in plan["buffers"]} >= {"weight", "grad", "state", "activation"}
    assert "without recomputation" in cli("plan", llama, "--train", "--lora", 4).stdout
    assert cli("plan", llama, "--lora", 4).stderr == "Error: --lora needs --train.\n"
    report = cli("bench", llama, "--train", "--profile", "--batch-tokens", 512, "--sample-tokens", 128).stdout
    assert re.search(r"training on 4 x 128 +[\d,.]+ +\d+% of", report) and "mlp_up_w.grad" in report
