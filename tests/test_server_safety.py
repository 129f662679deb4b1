"""Who may call the server, its limits, and clients that misbehave."""

import contextlib
import json
import random
import shutil
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from models import SMOL, save_tiny
from servers import serving, wait_for

from castiron import CastironError
from castiron.checkpoints import locate
from castiron.server import Access

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BRIEF = dict(prompt="Hi", max_tokens=2)
ENDLESS = dict(prompt="Hi", max_tokens=10**6, ignore_eos=True, speculate=False)  # Many minutes of work.


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """A tiny random model with a real tokenizer."""
    folder = save_tiny(tmp_path_factory.mktemp("quick"), "llama", vocab_size=49152, max_position_embeddings=2**18)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate(SMOL) / name, folder)
    return folder


@pytest.fixture(scope="module")
def server(quick):
    with serving(quick, f"--context={2**18}", f"--cache-tokens={2**18}", "--max-batch=2", "--max-queue=1") as server:
        yield server


def refusal(response):
    status, body, _ = response
    assert json.loads(body)["error"].keys() == {"message", "type", "param", "code"}
    return status


def test_it_listens_on_loopback_unless_it_has_a_key(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
    for host in ("0.0.0.0", "", "::", "example.com"):
        with pytest.raises(CastironError, match="Give --api-key"):
            Access(host)
    with pytest.raises(CastironError, match="--api-key must"):
        Access("0.0.0.0", api_key="")


def test_a_busy_port_gets_one_message(quick, server):
    command = [sys.executable, "-m", "castiron", "serve", quick, f"--port={server.port}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1) and "already in use" in done.stderr


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "attacker.example:8000"},
        {"Host": "127.0.0.1.attacker.example"},
        {"Origin": "https://attacker.example", "Content-Type": "text/plain"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_web_pages_cannot_call_it(server, headers):
    assert refusal(server.call(TEXT, BRIEF, headers)) == refusal(server.call("/v1/models", None, headers)) == 403
    assert server.call(TEXT, BRIEF, {"Host": "[::1]:8000"})[0] == 200


def test_a_key_and_what_it_may_let_in(quick, monkeypatch):
    monkeypatch.setenv("CASTIRON_API_KEY", "secret")
    page, key = {"Origin": "http://localhost:3000"}, {"Authorization": "Bearer secret"}
    with serving(quick, "--allow-host=proxy.example:8443", f"--allow-origin={page['Origin']}", "--name=own") as server:
        for wrong in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer é"}):
            assert refusal(server.call(TEXT, BRIEF, wrong)) == refusal(server.call("/v1/models", None, wrong)) == 401
        assert server.health()["status"] == "ok" and server.chat("Hi", max_tokens=1).model == "own"
        assert server.call(TEXT, None, page | {"Access-Control-Request-Method": "POST"}, "OPTIONS")[0] == 200
        status, _, headers = server.call(TEXT, BRIEF, key | page | {"Host": "proxy.example"})
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, page["Origin"])
        assert refusal(server.call(TEXT, BRIEF, key | {"Origin": "http://localhost:3001"})) == 403


def test_the_size_of_a_body_is_limited(server):
    assert refusal(server.call(TEXT, b"{", {"Content-Length": str(2**40)})) == 413
    assert refusal(server.call(TEXT, iter([b" " * 2**20] * 9))) == 413  # In chunks, with no length given.
    assert server.call(TEXT, b"\xef\xbb\xbf" + json.dumps(BRIEF, indent=2**20).encode())[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_and_clients_that_leave_make_room(server, stream):
    with contextlib.ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(server.begin(TEXT, ENDLESS | dict(stream=stream)))
        wait_for(lambda: server.health()["waiting"] == 1)
        response = server.call(TEXT, BRIEF)
        assert (refusal(response), response[2]["Retry-After"]) == (429, "1")
    wait_for(server.is_idle, 20)
    assert wait_for(lambda: server.call(TEXT, BRIEF | dict(n=3))[0] == 200)
    assert refusal(server.call(TEXT, BRIEF | dict(n=4))) == 400


def test_sigterm_drains(quick):
    with serving(quick, "--max-batch=1") as server, ThreadPoolExecutor() as pool:
        replies = [pool.submit(server.call, TEXT, ENDLESS | dict(max_tokens=n, stream=n > 5)) for n in [4000] * 3]
        wait_for(lambda: server.health()["waiting"])
        server.process.send_signal(signal.SIGTERM)
        assert all(each.result()[1].endswith(b"[DONE]\n\n") and b'"length"' in each.result()[1] for each in replies)
        assert server.process.wait(60) == 0


def test_a_second_signal_does_not_wait(quick):
    with serving(quick) as server, server.begin(TEXT, ENDLESS):
        wait_for(lambda: server.health()["running"])
        wait_for(lambda: server.process.send_signal(signal.SIGINT) or server.process.poll())
        assert server.process.returncode == 130


def test_a_client_that_stops_reading_is_dropped(quick):
    impatient = "import castiron.cli, castiron.server as s; s.access.STALL_SECONDS = 1; castiron.cli.main()"
    body = dict(prompt="word " * 2000, echo=True, logprobs=20, max_tokens=9, n=8, stream=True)
    with serving(quick, python=("-c", impatient)) as server, server.begin(TEXT, body):
        wait_for(lambda: server.health()["open"])
        assert wait_for(server.is_idle)


MALFORMED = [b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 5000, b'{"prompt": "\\ud800"}', b'{"prompt": [1e999]}']
ODD = [None, True, -1, 0, 1.5, 10**30, 1e308, "", "x", [], [[]], [0], [10**9], ["a", 1], {}, {"type": "text"}]
FIELDS = "prompt messages n stop seed temperature top_k top_p logprobs top_logprobs echo response_format stream_options"
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "boolean"}}}}


def misbehave(server, seed):
    draw = random.Random(seed)
    text = "The wall was built twice. " * draw.randrange(14) + str(draw.randrange(9))
    path, body = draw.choice(
        [
            (CHAT, dict(messages=[{"role": "user", "content": text}], logprobs=draw.random() < 0.3)),
            (TEXT, dict(prompt=text, echo=draw.random() < 0.3, logprobs=draw.choice([None, None, 0, 2]))),
        ]
    )
    body |= dict(max_tokens=draw.randrange(24), stream=draw.random() < 0.5, n=draw.choice([1, 1, 2]), seed=seed)
    body |= draw.choice([{}, dict(temperature=1), dict(frequency_penalty=0.1, stop="e"), dict(response_format=SCHEMA)])
    kind = draw.choice(["plain", "plain", "plain", "odd", "odd", "malformed", "leaves", "cut", "lost"])
    if kind in ("leaves", "cut"):
        with server.begin(path, body | dict(max_tokens=200), missing=5 * (kind == "cut")) as connection:
            if kind == "leaves" and body["stream"]:
                connection.recv(1)
        return kind, None
    body = body | {draw.choice(FIELDS.split()): draw.choice(ODD)} if kind == "odd" else body
    status, reply, _ = server.call(
        path + "s" * (kind == "lost"), draw.choice(MALFORMED) if kind == "malformed" else body
    )
    assert (b'{"error":' in reply) == (status != 200), reply
    return kind, status


def test_a_soak_ends_with_no_failure_no_page_held_and_flat_memory(quick):
    with (
        serving(quick, "--context=256", "--cache-tokens=512", "--max-batch=8") as server,
        ThreadPoolExecutor(12) as pool,
    ):
        outcomes, resident = Counter(), []
        for first in range(0, 2000, 500):
            outcomes.update(pool.map(misbehave, [server] * 500, range(first, first + 500)))
            wait_for(server.is_idle)
            resident.append(psutil.Process(server.process.pid).memory_info().rss)
        expected = [("plain", 200), ("odd", 200), ("odd", 400), ("malformed", 400), ("lost", 404)]
        assert outcomes.keys() == {*expected, ("leaves", None), ("cut", None)}
        assert resident[-1] - resident[0] < 16 << 20, resident
