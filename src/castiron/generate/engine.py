"""Turns the scheduler's chunks into steps of the program, and the results into tokens."""

import math
import os
import threading
from array import array
from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from castiron.generate.pages import PagePool
from castiron.generate.scheduler import Chunk, Request, Scheduler
from castiron.ir.dtypes import Array
from castiron.models.buffers import CACHE_TOKENS, CONTEXT, OUTPUTS, SEATS, SEQUENCES, TOKENS
from castiron.primitives import LAST_DRAWN, PAGE_TOKENS, Setting
from castiron.runtime.program import Program

_MOST_UNREAD = 16  # Tokens. Then a request whose caller has looked away gives up its place until it is back.


class _Flight(NamedTuple):
    """A step whose tokens the host has not seen yet."""

    rows: list[tuple[Request, int]]
    results: Callable[[], list[Array]]  # The tokens and their log-probabilities.


class Engine:
    """Any number of threads may wait on requests. Whichever holds the lock steps for all of them.

    On a device with a queue, a decode step starts before the tokens of the one before it are read.
    """

    def __init__(self, program: Program, known_ids: int, prefix_cache: bool) -> None:
        """Ids from `known_ids` up are spare rows of the embedding, and are never drawn."""
        self.program, self._prefix_cache, self._process = program, prefix_cache, os.getpid()
        self._lock, self._queued = threading.Lock(), program.compiled.backend.traits.queued
        self._start_over()
        self._page_table = program.input("page_table")
        # Between two steps the processor's caches are cold, and plain memory views cost far less than NumPy.
        self._token_ids, self._positions, self._seats, self._first_rows, self._output_rows = (
            program.input(name).data for name in ("token_ids", "positions", "seats", "first_rows", "output_rows")
        )
        self._counting = np.arange(program.compiled.bounds[CONTEXT], dtype=np.int32).data
        seats, words = program.compiled.plan.buffers["allowed"].shape
        allowed = np.packbits(np.arange(32 * words) < known_ids, bitorder="little").view(np.int32)
        program.write("allowed", np.broadcast_to(allowed, (seats, words)))

    def step_for(self, requests: Iterable[Request], ready: Callable[[], object]) -> None:
        """Take a step that serves these requests, unless another thread's step has made the caller `ready`."""
        if self._process != os.getpid():  # A thread that a fork left behind may have been in mid-step.
            self._lock, self._process, self._unsettled = threading.Lock(), os.getpid(), True
        with self._lock:
            if self._unsettled:
                self._start_over()
            self._unsettled = True
            for request in requests:
                if request not in self._admitted:
                    self._admit(request)
            if not ready():
                self._step()
            self._unsettled = False

    def _start_over(self) -> None:
        """After an interruption, nothing about pages can be trusted. Callers bring their requests again."""
        bounds = self.program.compiled.bounds
        pool = PagePool(math.ceil(bounds[CACHE_TOKENS] / PAGE_TOKENS), self._prefix_cache)
        self.scheduler = Scheduler(pool, bounds[SEATS], bounds[TOKENS], bounds[OUTPUTS])
        self._admitted: set[Request] = set()
        self._seated: dict[int, tuple[Request, int]] = {}  # By seat: who was there at the last step, and how far.
        self._flight: _Flight | None = None
        self._unsettled = False

    def _admit(self, request: Request) -> None:
        request.awaited = 0
        request.settle()
        self._admitted.add(request)
        self.scheduler.waiting.append(request)

    def _step(self) -> None:
        if self._flight and any(each.length == each.limit for each, _ in self._flight.rows):
            self._land()  # A request's last token is on its way.
            return
        for request in [each for each in self._admitted if each.finish_reason or each.unread > _MOST_UNREAD]:
            self.scheduler.remove(request)
            self._admitted.remove(request)
        chunks = self.scheduler.schedule()
        outputs = self._launch(chunks)
        drawn = self.program.read_later(outputs, "next_tokens", "next_logprobs")
        self._land()

        rows, row = [], 0
        for chunk in chunks:
            request, start, stop, wanted = chunk
            if not request.finish_reason:  # Otherwise it ended while this step was being queued.
                self.scheduler.advance(chunk)
                if request.on_logits:
                    request.on_logits(start, self.program.read("logits", row + wanted)[row:])
                    request.finish_reason = "length" if stop == request.limit else request.finish_reason
                elif wanted:
                    request.awaited = 1
                    rows.append((request, row))
            row += wanted
        self._flight = _Flight(rows, drawn)
        if not self._queued or any(not request.logprobs for request, _ in rows):  # A first token never waits.
            self._land()

    def _launch(self, chunks: list[Chunk]) -> int:
        """Gives the number of rows that get logits."""
        tokens = outputs = 0
        for index, chunk in enumerate(chunks):
            request, start, stop, wanted = chunk
            self._update_seat(chunk)
            self._first_rows[index] = tokens
            rows, tokens = slice(tokens, tokens + stop - start), tokens + stop - start
            self._token_ids[rows] = array("i", request.tokens[start:stop] or [LAST_DRAWN])
            self._positions[rows], self._seats[rows] = (
                self._counting[start:stop],
                array("i", [request.seat]) * (stop - start),
            )
            for row in range(tokens - wanted, tokens):
                self._output_rows[outputs] = row
                outputs += 1
        self.program.run({TOKENS: tokens, SEQUENCES: len(chunks), OUTPUTS: outputs})
        return outputs

    def _update_seat(self, chunk: Chunk) -> None:
        request, start, stop, _ = chunk
        seat, sampling = request.seat, request.sampling
        stayed = self._seated.get(seat) == (request, start)
        if not stayed:
            self.program.input("settings")[seat] = astuple(sampling)[: len(Setting)]
            self.program.input("seeds")[seat].view(np.uint64)[0] = int(sampling.seed) % 2**64
        if not stayed and sampling.penalized:
            history = np.zeros(self.program.compiled.plan.buffers["history"].shape[1], np.float32)
            history[request.tokens[: request.prompt_length]] = 0.5
            np.add.at(history, request.tokens[request.prompt_length :], 1)
            self.program.write("history", history, seat)
        self._page_table[seat, : len(request.pages)] = request.pages
        self._seated[seat] = request, stop

    def _land(self) -> None:
        flight, self._flight = self._flight, None
        if not flight or not flight.rows:
            return
        tokens, logprobs = (each.tolist() for each in flight.results())
        for request, row in flight.rows:
            request.awaited = 0
            if math.isnan(logprobs[row]):
                request.finish_reason = "error"
            else:
                request.logprobs.append(logprobs[row])
                request.tokens.append(tokens[row])
                request.settle()
