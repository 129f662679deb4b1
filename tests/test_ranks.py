"""Data-parallel training, with real processes."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from models import random_ids, whole_error
from safetensors.numpy import load_file
from servers import wait_for
from test_cli import cli
from test_cli_training import EXAMPLE, chatty, metrics  # noqa: F401

from castiron import Trainer
from castiron.train import buckets
from castiron.train.ranks import Ranks

OPTIONS = ["--steps=60", "--batch-tokens=150", "--held-out=0.1", "--lr=0.01", "--precision=f32"]


@pytest.fixture(scope="module")
def arguments(chatty):  # noqa: F811
    return ["train", str(chatty), str(EXAMPLE), *OPTIONS]


@pytest.fixture(scope="module")
def alone(arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    assert cli(*arguments, "--out", out).returncode == 0
    return out


def assert_follows(out, alone):
    own, theirs = metrics(out), metrics(alone)
    assert [(each["step"], each["tokens"]) for each in own] == [(each["step"], each["tokens"]) for each in theirs]
    for key in ("loss", "held_out_loss", "gradient_norm"):
        np.testing.assert_allclose(*([each.get(key, 0) for each in run] for run in (own, theirs)), atol=1e-3)
    assert whole_error(*(load_file(each / "model.safetensors") for each in (out, alone))) < 1e-3


def torchrun(count, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    return cli(*arguments, python=[*launcher, "-m", "castiron"])


@contextlib.contextmanager
def two_ranks(arguments, extras=([], []), hosts=([], []), address="127.0.0.1", interface="lo"):
    """As torchrun would start them on two hosts, where neither's launcher sees the other die."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | dict(
        WORLD_SIZE="2", MASTER_ADDR=address, MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=interface
    )
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, (host, extra) in enumerate(zip(hosts, extras, strict=True)):
            command = [*host, sys.executable, "-m", "castiron", *map(str, arguments), "--threads=1", *extra]
            ranks.append(
                subprocess.Popen(command, env=environment | dict(RANK=str(rank)), stderr=subprocess.PIPE, text=True)
            )
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        yield ranks


def wait_for_step(out, step):
    wait_for(lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text().count("\n") >= step)


@pytest.mark.parametrize("count", [2, 5])  # Steps have about three samples, so some of five ranks get none.
def test_ranks_follow_one_alone_with_dropout(arguments, alone, tmp_path, count):
    done = torchrun(count, *arguments, "--out", tmp_path)
    assert done.returncode == 0 and done.stderr.count("Saved.") == 1, done.stderr
    assert_follows(tmp_path, alone)


@pytest.mark.parametrize(("stop", "victim"), [(signal.SIGKILL, 1), (signal.SIGKILL, 0), (signal.SIGSTOP, 1)])
def test_the_others_stop_when_a_rank_is_lost_and_one_alone_resumes(arguments, alone, tmp_path, stop, victim):
    with two_ranks([*arguments, "--out", tmp_path, *["--save-every=0"] * (victim == 0)]) as ranks:
        wait_for_step(tmp_path, 3)
        ranks[victim].send_signal(stop)
        errors = ranks[1 - victim].communicate(timeout=60)[1]
        assert ranks[1 - victim].returncode == 1 and "Another rank has stopped" in errors and "Traceback" not in errors
    assert "Resuming after step" in cli(*arguments, "--out", tmp_path, "--resume").stderr
    assert_follows(tmp_path, alone)


def test_a_signal_to_one_rank_saves_and_more_ranks_resume(arguments, alone, tmp_path):
    with two_ranks([*arguments, "--out", tmp_path]) as ranks:
        wait_for_step(tmp_path, 2)
        ranks[1].terminate()
        assert "Saved step" in ranks[0].communicate(timeout=60)[1] and ranks[1].wait(60) == ranks[0].returncode == 143
    assert torchrun(3, *arguments, "--out", tmp_path, "--resume").returncode == 0
    assert_follows(tmp_path, alone)


def test_ranks_that_differ_are_refused(arguments, tmp_path):
    with two_ranks([*arguments, "--out", tmp_path / "out"], ([], ["--lr=0.5"])) as ranks:
        assert any("Ranks 0 and 1 differ in their options" in each.communicate(timeout=120)[1] for each in ranks)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable."""
    names = [f"castiron-{os.getpid()}-{side}" for side in "ab"]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for index, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{index}/24", "dev", "cable")
            for link in ("cable", "lo"):
                ip("-n", name, "link", "set", link, "up")
        yield [[shutil.which("ip"), "netns", "exec", name] for name in names]


def test_two_hosts_follow_one_alone(arguments, alone, tmp_path, hosts):
    with two_ranks([*arguments, "--out", tmp_path], hosts=hosts, address="10.77.0.1", interface="cable") as ranks:
        assert [each.wait(180) for each in ranks] == [0, 0]
    assert_follows(tmp_path, alone)


@pytest.mark.parametrize("options", [dict(recompute=True), dict(lora_rank=4)])
def test_a_bucket_leaves_early_and_is_not_written_afterwards(llama, monkeypatch, options):
    sent = []

    class Watching(Ranks):
        def start_sum(self, values):
            if values.dtype == np.float32:
                sent.append((values, values.copy()))
            return lambda: None

    monkeypatch.setattr(buckets, "BUCKET_BYTES", 8000)
    trainer, plain = (Trainer(llama, 64, **options) for _ in range(2))
    trainer.join(Watching())
    samples = [random_ids(50), random_ids(40, 1)]
    assert trainer.step(samples) == plain.step(samples)
    assert all(np.array_equal(*each) for each in sent)
    assert sum(values.nbytes for values, _ in sent) == len(trainer.plan.regions["gradients"])
    assert len({each.ready for each in buckets.buckets(trainer.program.compiled)}) > 2
