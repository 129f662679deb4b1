"""Turns the scheduler's chunks into steps of the program, and the results into tokens."""

import math
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import astuple

import numpy as np

from castiron.generate.pages import PagePool
from castiron.generate.scheduler import Chunk, Request, Scheduler
from castiron.models.buffers import CACHE_TOKENS, OUTPUTS, SEATS, TOKENS
from castiron.primitives import PAGE_TOKENS, Setting
from castiron.runtime.program import Program

_MOST_UNREAD = 16  # Tokens. Then a request whose caller has looked away gives up its place until it is back.


class Engine:
    """Any number of threads may wait on requests. Whichever holds the lock steps for all of them."""

    def __init__(self, program: Program, known_ids: int, prefix_cache: bool) -> None:
        """Ids from `known_ids` up are spare rows of the embedding, and are never drawn."""
        self.program, self._prefix_cache, self._process = program, prefix_cache, os.getpid()
        self._lock = threading.Lock()
        self._start_over()
        self._logits, self._history, self._page_table = program["logits"], program["history"], program["page_table"]
        # Between two steps the processor's caches are cold, and plain memory views cost far less than NumPy.
        self._token_ids, self._positions, self._seats, self._output_rows, self._next_tokens, self._next_logprobs = (
            program[name].data
            for name in ("token_ids", "positions", "seats", "output_rows", "next_tokens", "next_logprobs")
        )
        allowed = program["allowed"].view(np.uint8)
        allowed[:] = np.packbits(np.arange(8 * allowed.shape[1]) < known_ids, bitorder="little")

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
        self._unsettled = False

    def _admit(self, request: Request) -> None:
        request.settle()
        self._admitted.add(request)
        self.scheduler.waiting.append(request)

    def _step(self) -> None:
        for request in [each for each in self._admitted if each.finish_reason or each.unread > _MOST_UNREAD]:
            self.scheduler.remove(request)
            self._admitted.remove(request)
        chunks = self.scheduler.schedule()
        tokens = outputs = 0
        for chunk in chunks:
            request, start, stop, wanted = chunk
            self._update_seat(chunk)
            for position in range(start, stop):
                self._token_ids[tokens], self._positions[tokens] = request.tokens[position], position
                self._seats[tokens] = request.seat
                tokens += 1
            for row in range(tokens - wanted, tokens):
                self._output_rows[outputs] = row
                outputs += 1
        self.program.run({TOKENS: tokens, OUTPUTS: outputs})

        row = 0
        for chunk in chunks:
            request, start, stop, wanted = chunk
            self.scheduler.advance(chunk)
            if request.on_logits:
                request.on_logits(start, self._logits[row : row + wanted])
                request.finish_reason = "length" if stop == request.limit else request.finish_reason
            elif wanted:
                self._append(request, self._next_tokens[row], self._next_logprobs[row])
            row += wanted

    def _update_seat(self, chunk: Chunk) -> None:
        request, start, stop, _ = chunk
        seat, sampling = request.seat, request.sampling
        stayed = self._seated.get(seat) == (request, start)
        if not stayed:
            self.program["settings"][seat] = astuple(sampling)[: len(Setting)]
            self.program["seeds"][seat].view(np.uint64)[0] = int(sampling.seed) % 2**64
        if not stayed and sampling.penalized:
            prompt_length, history = request.prompt_length, self._history[seat]
            history[:] = 0
            history[request.tokens[:prompt_length]] = 0.5
            np.add.at(history, request.tokens[prompt_length:], 1)
        self._page_table[seat, : len(request.pages)] = request.pages
        self._seated[seat] = request, stop

    def _append(self, request: Request, token: int, logprob: float) -> None:
        if math.isnan(logprob):
            request.finish_reason = "error"
            return
        request.logprobs.append(logprob)
        request.tokens.append(token)
        if request.sampling.penalized:
            self._history[request.seat, token] += 1
        request.settle()
