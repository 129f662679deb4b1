"""The server's life: listen, load, serve, drain."""

import gc
import os
import signal
import sys
from contextlib import closing
from types import FrameType

import uvicorn

from castiron.errors import require_integer
from castiron.generate.model import Model
from castiron.generate.prompts import Prompter
from castiron.runtime.blueprint import Blueprint
from castiron.server.access import Access
from castiron.server.app import create_app
from castiron.server.service import Service
from castiron.server.worker import Worker


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains. Unlike uvicorn's own, it is not raised again afterwards."""
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True


def serve(blueprint: Blueprint, access: Access, name: str, max_queue: int = 256) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests in hand are finished."""
    places = blueprint.options.max_batch + require_integer("--max-queue", max_queue, 0)
    prompter = Prompter(blueprint)
    prompter.text.encode("")  # A model without a tokenizer is refused before its weights load, as is a busy port.
    with access.listen() as listener:
        model = Model(blueprint, prompter)
        with closing(Worker(model.engine)) as worker:
            app = create_app(Service(model, worker, name, places), access)
            server = _Server(uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off", ws="none"))
            for each in (signal.SIGTERM, signal.SIGINT):  # Already now, as the address is about to be announced.
                signal.signal(each, server.handle_exit)
            gc.freeze()  # Otherwise a full collection would hold up a step to walk the model's graph.
            host = f"[{access.host}]" if ":" in access.host else access.host
            url = f"http://{host}:{listener.getsockname()[1]}/v1"
            print(f"Serving {name} at {url} on {model.device}", file=sys.stderr, flush=True)
            server.run([listener])
