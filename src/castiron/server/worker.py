"""The thread that takes the model's steps, and hands their text to the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from castiron.errors import CastironError
from castiron.generate.completion import Reader
from castiron.generate.engine import Engine
from castiron.generate.request import BrokenModel
from castiron.server.errors import ApiError

# Waking the event loop takes a core from the model, so streams are fed together, at about a screen's rate.
_FEED_SECONDS = 0.03


class Piece(NamedTuple):
    """Part of one answer."""

    choice: int
    text: str
    positions: range  # Of its tokens, counted from the prompt's first.
    finish_reason: str | None


class Job:
    """The answers to one HTTP request. Unless it is streamed, each comes as one piece."""

    def __init__(self, readers: Sequence[Reader], streamed: bool) -> None:
        self.readers, self.open, self._streamed = readers, dict(enumerate(readers)), streamed
        self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue[list[Piece] | ApiError]()
        self._held: list[Piece] = []

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        unfinished = len(self.readers)
        while unfinished:
            if isinstance(batch := await self._queue.get(), ApiError):
                raise batch
            unfinished -= sum(bool(piece.finish_reason) for piece in batch)
            yield batch

    def abort(self, error: ApiError) -> None:
        """From any thread. The work stops at the end of the step in hand."""
        self._send(error)
        for reader in self.readers:
            reader.cancel()

    def collect(self) -> bool:
        """Read what the last step brought. True if it holds an answer's start or end, which should not wait."""
        urgent = False
        for choice, reader in [each for each in self.open.items() if each[1].has_news()]:
            start = reader.request.read
            try:
                text = reader.read()
            except CastironError as error:
                self.abort(ApiError(500 if isinstance(error, BrokenModel) else 400, str(error)))
                self.open.clear()
                return True
            done = reader.completion
            if done:
                del self.open[choice]
                start, text = (start, text) if self._streamed else (reader.prompt_tokens, done.text)
            if done or self._streamed:
                reason = done.finish_reason if done else None
                self._held.append(Piece(choice, text, range(start, reader.request.read), reason))
                urgent |= bool(done) or start == reader.prompt_tokens
        return urgent

    def feed(self) -> None:
        if self._held:
            self._send(self._held)
            self._held = []

    def _send(self, item: list[Piece] | ApiError) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._inbox = engine, queue.SimpleQueue[Job | None]()
        self._jobs: list[Job] = []
        self._next_feed = 0.0
        self._thread = threading.Thread(target=self._run, name="castiron-steps")
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._receive():
            try:
                self._step()
            except Exception:
                logging.getLogger("castiron").exception("A step failed.")
                for job in self._jobs:
                    job.abort(ApiError(500, "The model failed. The server's log has the cause."))
                self._jobs.clear()

    def _receive(self) -> bool:
        """Waits while there is no work. False once closed."""
        while not self._jobs or not self._inbox.empty():
            if not (job := self._inbox.get()):
                return False
            self._jobs.append(job)
        return True

    def _step(self) -> None:
        readers = [reader for job in self._jobs for reader in job.open.values()]
        self._engine.step_for([each.request for each in readers], lambda: any(map(Reader.has_news, readers)))
        urgent = [job for job in self._jobs if job.collect()]
        if urgent:
            self._engine.step_for((), lambda: True)  # Frees the pages of those that ended.
        if due := time.monotonic() >= self._next_feed:
            self._next_feed = time.monotonic() + _FEED_SECONDS
        for job in self._jobs if due else urgent:
            job.feed()
        self._jobs = [job for job in self._jobs if job.open]
