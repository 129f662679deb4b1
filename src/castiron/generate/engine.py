"""Turns the scheduler's chunks into steps of the program, and the results into tokens."""

import math
import threading
from collections.abc import Callable
from dataclasses import astuple

import numpy as np

from castiron.generate.pages import PagePool
from castiron.generate.scheduler import Chunk, Request, Scheduler
from castiron.models.buffers import CACHE_TOKENS, OUTPUTS, SEATS, TOKENS
from castiron.primitives import PAGE_TOKENS, Setting
from castiron.runtime.program import Program


class Engine:
    """Any number of threads may wait on requests. Whichever holds the lock steps for all of them."""

    def __init__(self, program: Program, known_ids: int, prefix_cache: bool) -> None:
        """Ids from `known_ids` up are spare rows of the embedding, and are never drawn."""
        bounds = program.compiled.bounds
        pool = PagePool(math.ceil(bounds[CACHE_TOKENS] / PAGE_TOKENS), prefix_cache)
        self.program, self.scheduler = program, Scheduler(pool, bounds[SEATS], bounds[TOKENS], bounds[OUTPUTS])
        self._lock = threading.Lock()
        self._seated: dict[int, tuple[Request, int]] = {}  # By seat: who was there at the last step, and how far.
        self._logits, self._history, self._page_table = program["logits"], program["history"], program["page_table"]
        # Between two steps the processor's caches are cold, and plain memory views cost far less than NumPy.
        self._token_ids, self._positions, self._seats, self._output_rows, self._next_tokens, self._next_logprobs = (
            program[name].data
            for name in ("token_ids", "positions", "seats", "output_rows", "next_tokens", "next_logprobs")
        )
        allowed = program["allowed"].view(np.uint8)
        allowed[:] = np.packbits(np.arange(8 * allowed.shape[1]) < known_ids, bitorder="little")

    def submit(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def step_unless(self, ready: Callable[[], object]) -> None:
        with self._lock:
            if not ready():  # Another thread's step may have done it.
                self._step()

    def _step(self) -> None:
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
            prompt_length, history = len(request.tokens) - len(request.logprobs), self._history[seat]
            history[:] = 0
            history[request.tokens[:prompt_length]] = 0.5
            np.add.at(history, request.tokens[prompt_length:], 1)
        if not stayed or start % PAGE_TOKENS == 0 or stop - start > 1:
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
        if token in request.end_ids or len(request.tokens) == request.limit:
            request.finish_reason = "stop" if token in request.end_ids else "length"
