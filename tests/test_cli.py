import json
import os
import re
import subprocess
import sys

import pytest
from models import GPT2, SMOL

import castiron
from castiron.checkpoints import locate


def cli(*arguments, stdin="", python=("-m", "castiron")):
    command = [sys.executable, *python, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=os.environ | {"COLUMNS": "120"})


def test_run_answers_without_network_torch_or_compiler():
    locate(SMOL)
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen"), event
sys.addaudithook(refuse)
from castiron.cli import main
main()"""
    done = cli("run", SMOL, "What is the capital of France?", python=("-c", script))
    assert (done.returncode, done.stdout) == (0, "The capital of France is Paris.\n")
    assert "tokens/s" in done.stderr


@pytest.mark.parametrize(("source", "flags"), [(GPT2, []), (SMOL, ["--raw"])])
def test_plain_text_is_continued(source, flags):
    done = cli("run", source, "-", "--max-tokens", 9, "--temperature", 0.9, "--seed", 4, *flags, stdin="Once upon a")
    assert done.stdout == castiron.load(source).generate("Once upon a", 9, 0.9, 4).text + "\n"


def test_a_chat_remembers_until_it_is_cleared():
    turns, model, messages, expected = ["My name is Ada.", "What is my name?"], castiron.load(SMOL), [], []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        expected.append(model.generate(messages, 20).text)
        messages.append({"role": "assistant", "content": expected[-1]})
    done = cli("run", SMOL, "--max-tokens", 20, stdin="\n".join([*turns, "", "/clear", turns[0]]))
    assert done.stdout == "\n".join([*expected, expected[0], ""])


def test_plan_needs_only_a_config(edited):
    folder = edited()
    with_weights = json.loads(cli("plan", folder, "--json", "--weights", "q8_0").stdout)
    (folder / "model.safetensors").unlink()
    plan = json.loads(cli("plan", folder, "--json", "--weights", "q8_0").stdout)
    assert plan == with_weights
    buffers = {each["name"]: each for each in plan["buffers"]}
    assert plan["total_bytes"] == max(each["offset"] + each["bytes"] for each in buffers.values() if each["bytes"])
    expected = dict(scope="layer", role="weight", dtype="q8_0", shape=[128, 64], bytes=8704, alias_of=None, first_use=3)
    assert buffers["layers.0.wq"].items() >= expected.items()
    assert buffers["lm_head"]["alias_of"] == "token_embedding"
    assert re.search(r"wq +weight +f32 128x64", cli("plan", folder).stdout)


def test_bench_runs_on_a_config_alone(edited):
    folder = edited()
    (folder / "model.safetensors").unlink()
    report = cli("bench", folder, "--random-weights", "--profile", "--weights", "q8_0").stdout
    assert re.search(r"prefill of 512 +[\d,.]+ +\d+% of [\d,.]+ G", report)
    assert re.search(r"decode of 64 after 1 +[\d,.]+", report) and "attn_output" in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "./nowhere", "Hi"], "no folder or file './nowhere'"),
        (["run", SMOL, "word " * 100, "--context", 64], "has 131 tokens, and the context holds 64"),
        (["run", SMOL, "Hi", "--temperature", -1], "temperature must be"),
        (["run", GPT2, "Hi", "--system", "Be brief."], "needs a chat template"),
        (["plan", SMOL, "--weights", "q2"], "weights must be one of"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    done = cli(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr
