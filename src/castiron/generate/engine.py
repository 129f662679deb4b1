"""Takes steps for all requests, and turns the results into their tokens."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from castiron.errors import CastironError
from castiron.generate.request import BrokenModel, Chunk, Request
from castiron.generate.speculation import DraftModel, Speculator
from castiron.generate.stepper import Drawn, Stepper

_MOST_UNREAD = 16  # Tokens. Then a request whose caller has looked away gives up its place until it is back.
_NOT_FINITE = "The model's logits are not finite. Its weights hold NaN or overflow; fetch them again."


class _Flight(NamedTuple):
    """A step whose tokens the host has not seen yet."""

    chunks: list[tuple[Chunk, int]]  # With the row of each one's first output.
    drawn: Drawn


class Engine:
    """Any number of threads may wait on requests. Whichever holds the lock steps for all of them.

    On a device with a queue, a decode step starts before the tokens of the one before it are read.
    """

    def __init__(self, stepper: Stepper, draft: Stepper | None = None) -> None:
        self._stepper, self._draft, self._process = stepper, draft, os.getpid()
        self._lock, self._queued = threading.Lock(), stepper.program.compiled.backend.traits.queued
        self._start_over()

    def step_for(self, requests: Iterable[Request], ready: Callable[[], object]) -> None:
        """Take a step that serves these requests, unless the caller is `ready`. Those that have ended leave first."""
        if self._process != os.getpid():  # A thread that a fork left behind may have been in mid-step.
            self._lock, self._process, self._unsettled = threading.Lock(), os.getpid(), True
        with self._lock:
            if self._unsettled:
                self._start_over()
            self._unsettled = True
            for request in requests:
                if request not in self._admitted:
                    self._admit(request)
            for request in [each for each in self._admitted if each.finish_reason or each.unread > _MOST_UNREAD]:
                self._dismiss(request)
            if not ready():
                self._step()
            self._unsettled = False

    def _start_over(self) -> None:
        """After an interruption, nothing about pages can be trusted. Callers bring their requests again."""
        self.scheduler = self._stepper.start_over()
        self._speculator = Speculator(self.scheduler, DraftModel(self._draft, self._stepper) if self._draft else None)
        self._admitted: set[Request] = set()
        self._flight: _Flight | None = None
        self._unsettled = False

    def _admit(self, request: Request) -> None:
        request.awaited = 0
        request.settle()
        self._admitted.add(request)
        self.scheduler.waiting.append(request)

    def _dismiss(self, request: Request) -> None:
        if request.awaited and not request.finish_reason:
            self._land()
        self.scheduler.remove(request)
        self._speculator.forget(request)
        self._admitted.remove(request)

    def _step(self) -> None:
        landing = [chunk.request for chunk, _ in self._flight.chunks] if self._flight else []
        if any(each.length == each.limit for each in landing) or not (chunks := self.scheduler.schedule()):
            self._land()  # A request's last token is on its way.
            return
        chunks = self._speculator.extend(chunks)
        for chunk in chunks:
            if chunk.request.constraint and chunk.outputs:
                self._constrain(chunk.request)
        started, drawn = time.perf_counter(), self._stepper.launch(chunks)
        self._land()

        flight, row = _Flight([], drawn), 0
        for chunk in chunks:
            request, stop = chunk.request, chunk.stop - len(chunk.guesses)
            if not request.finish_reason:  # Otherwise it ended while this step was being queued.
                self.scheduler.advance(request, stop)
                if chunk.outputs:
                    request.awaited = int(stop == len(request.tokens) < request.limit)
                    flight.chunks.append((chunk, row))
            row += chunk.outputs
        self._flight = flight
        if not self._queued or any(chunk.request.needs_host for chunk, _ in flight.chunks):
            self._land()
            self._speculator.note_time(chunks, time.perf_counter() - started)

    def _constrain(self, request: Request) -> None:
        assert request.constraint
        try:
            self._stepper.allow(request.seat, request.constraint(request.tokens[request.prompt_length :]))
        except CastironError as error:
            request.fail(error)

    def _land(self) -> None:
        flight, self._flight = self._flight, None
        if not flight or not flight.chunks:
            return
        tokens, logprobs = (each.tolist() for each in flight.drawn())
        watching = any(chunk.request.watcher for chunk, _ in flight.chunks)
        logits = self._stepper.program.read("logits", len(tokens)) if watching else None
        for chunk, first in flight.chunks:
            request, rows = chunk.request, slice(first, first + chunk.outputs)
            if request.watcher and logits is not None:
                log_sums = logits[range(rows.start, rows.stop), tokens[rows]] - np.array(logprobs[rows])
                request.watcher(chunk.stop - chunk.outputs, logits[rows], log_sums)
                request.watched = chunk.stop - len(chunk.guesses)
            if request.awaited:
                request.awaited, last = 0, slice(rows.stop - len(chunk.guesses) - 1, rows.stop)
                self._keep(chunk, tokens[last], logprobs[last])
            request.settle()

    def _keep(self, chunk: Chunk, tokens: list[int], logprobs: list[float]) -> None:
        """Each token after the first was drawn on a guess, and stands if every guess so far came true."""
        request = chunk.request
        for token, logprob, guess in zip(tokens, logprobs, [*chunk.guesses, None], strict=True):
            if math.isnan(logprob):
                request.fail(BrokenModel(_NOT_FINITE))
                return
            request.logprobs.append(logprob)
            request.tokens.append(token)
            request.watched = len(request.tokens) - 1
            if token != guess or token in request.end_ids:
                return
            self.scheduler.advance(request, len(request.tokens))
