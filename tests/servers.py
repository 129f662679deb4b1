"""A real server process, for tests to call."""

import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import openai


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        found = wait_for(lambda: re.search(r":(\d+)/v1", log.read_text()) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        self.port = int(found[1])
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key="secret", max_retries=0)

    def chat(self, messages, **settings):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model="any", messages=messages, **settings)

    def complete(self, prompt, **settings):
        return self.client.completions.create(model="any", prompt=prompt, **settings)

    def call(self, path, body=None, headers=None, method=None):
        """The status, the body and the headers."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read(), response.headers

    def begin(self, path, body, missing=0):
        """A connection that has sent a request, but for its last bytes."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data[: len(data) - missing])
        return connection

    def health(self):
        return json.loads(self.call("/health")[1])

    def is_idle(self):
        health = self.health()
        return not any(map(health.get, ("running", "waiting", "open"))) and health["free_pages"] == health["pages"]


@contextmanager
def serving(source, *arguments, python=("-m", "castiron")):
    """Whatever a test does, the server must log nothing but its address."""
    command = [sys.executable, *python, "serve", str(source), "--port=0", *arguments]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            server = Server(process, Path(log.name))
            with server.client:
                yield server
        finally:
            process.kill()
        assert len(server.log.read_text().splitlines()) == 1, server.log.read_text()
