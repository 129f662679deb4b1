"""One request's way through the server, from its body to its last event."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from castiron.errors import CastironError
from castiron.generate.completion import Reader
from castiron.generate.model import Model
from castiron.generate.prompts import PromptTooLong
from castiron.server.bodies import Body
from castiron.server.errors import ApiError
from castiron.server.replies import Json, Reply, event
from castiron.server.worker import Job, Worker
from castiron.text import Tokenizer

MOST_BODY_BYTES, BODY_SECONDS = 8 << 20, 60
CLIENT_LEFT = 499  # A status that nobody will see.

_B = TypeVar("_B", bound=Body)


class Service:
    def __init__(self, model: Model, worker: Worker, name: str, places: int) -> None:
        """`places` bounds the sequences that are being read, waiting, running or being sent."""
        self.model, self.name, self._worker = model, name, worker
        self._places, self._taken = places, 0

    def health(self) -> Json:
        scheduler = self.model.engine.scheduler
        counts = {"running": len(scheduler.running), "waiting": len(scheduler.waiting), "open": self._taken}
        return {"status": "ok", **counts, "pages": scheduler.pool.size, "free_pages": scheduler.pool.free}

    async def answer(
        self,
        request: Request,
        held: ExitStack,
        kind: type[_B],
        make_reply: Callable[[_B, Sequence[Reader], Tokenizer, str], Reply],
    ) -> Response:
        """What is put in `held` is let go once the response has ended, in whatever way."""
        self._take(1, held)
        body = kind.parse(await _read(request))
        if (count := len(body.prompts) * body.n) > self._places:
            raise ApiError(400, f"This asks for {count:,} answers, and the server takes {self._places:,} at a time.")
        self._take(count - 1, held)
        readers = await asyncio.to_thread(self._readers, body)
        job, reply = Job(readers, body.stream), make_reply(body, readers, self.model.prompter.text, self.name)
        held.callback(job.abort, ApiError(CLIENT_LEFT, "The response has ended."))
        held.callback(asyncio.create_task(_abort_on_leaving(request, job)).cancel)
        self._worker.submit(job)
        if body.stream:
            return StreamingResponse(_events(job, reply), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        pieces = [piece async for batch in job.pieces() for piece in batch]
        return Response(await asyncio.to_thread(reply.whole, pieces), media_type="application/json")

    def _take(self, count: int, held: ExitStack) -> None:
        if self._taken + count > self._places:
            raise ApiError(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")
        self._taken += count
        held.callback(self._give_back, count)

    def _give_back(self, count: int) -> None:
        self._taken -= count

    def _readers(self, body: Body) -> list[Reader]:
        prompter = self.model.prompter
        try:
            prompts = [prompter.encode(prompt) for prompt in body.prompts]
            if body.max_tokens != 0 and max(map(len, prompts)) == prompter.context:
                raise PromptTooLong(f"The prompt fills the context of {prompter.context:,} tokens. Shorten it.")
            return [prompter.reader(ids, **body.settings(choice)) for ids in prompts for choice in range(body.n)]
        except CastironError as error:
            code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
            raise ApiError(400, str(error), code=code) from None


async def _read(request: Request) -> bytes:
    data, size = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while max(size, len(data)) <= MOST_BODY_BYTES:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise ApiError(CLIENT_LEFT, "The client has left.")
                data += message["body"]
                if not message.get("more_body") and len(data) <= MOST_BODY_BYTES:
                    return bytes(data)
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    raise ApiError(413, f"The body is larger than {MOST_BODY_BYTES >> 20} MiB.", code="request_too_large")


async def _abort_on_leaving(request: Request, job: Job) -> None:
    await request.receive()  # After the body, the only message is that of a disconnection.
    job.abort(ApiError(CLIENT_LEFT, "The client has left."))


async def _events(job: Job, reply: Reply) -> AsyncIterator[str]:
    try:
        async for pieces in job.pieces():
            yield reply.events(pieces)
        yield reply.ending()
    except ApiError as error:
        yield event(error.body)
