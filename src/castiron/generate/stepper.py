"""Turns the scheduler's chunks into a run of the program."""

import math
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from castiron.generate.pages import PagePool
from castiron.generate.request import Chunk, Request
from castiron.generate.scheduler import Scheduler
from castiron.ir.dtypes import Array
from castiron.models.buffers import CACHE_TOKENS, CONTEXT, OUTPUTS, SEATS, SEQUENCES, TOKENS
from castiron.primitives import LAST_DRAWN, PAGE_TOKENS, Setting
from castiron.runtime.program import Program

Drawn = Callable[[], list[Array]]  # Waits for a step's tokens and their log-probabilities, one for each output.

_SETTINGS = [each.name.lower() for each in Setting]


class Stepper:
    def __init__(self, program: Program, known_ids: int, prefix_cache: bool) -> None:
        """Ids from `known_ids` up are spare rows of the embedding, and are never drawn."""
        self.program, self._prefix_cache = program, prefix_cache
        self._page_table, self._settings = program.input("page_table"), program.input("settings")
        self._seeds = program.input("seeds").view(np.uint64)
        # Between two steps the processor's caches are cold, and plain memory views cost far less than NumPy.
        names = "token_ids", "positions", "seats", "samplers", "first_rows", "output_rows"
        self._token_ids, self._positions, self._seats, self._samplers, self._first_rows, self._output_rows = (
            program.input(name).data for name in names
        )
        bounds, buffers = program.compiled.bounds, program.compiled.plan.buffers
        self._counting = np.arange(max(bounds[CONTEXT], bounds[TOKENS]), dtype=np.int32).data
        (seats, words), self._vocab = buffers["allowed"].shape, buffers["history"].shape[1]
        self._known = np.packbits(np.arange(32 * words) < known_ids, bitorder="little").view(np.int32)
        self._constrained: set[int] = set()  # Seats that may allow fewer tokens than the known ones.
        program.write("allowed", np.broadcast_to(self._known, (seats, words)))

    def start_over(self) -> Scheduler:
        """Forget what the seats and the cache hold."""
        bounds = self.program.compiled.bounds
        self._seated: dict[int, tuple[Request, int]] = {}  # Whose settings and history a seat has, and how far.
        pool = PagePool(math.ceil(bounds[CACHE_TOKENS] / PAGE_TOKENS), self._prefix_cache)
        return Scheduler(pool, bounds[SEATS], bounds[TOKENS], bounds[OUTPUTS])

    def launch(self, chunks: Sequence[Chunk]) -> Drawn:
        tokens = outputs = 0
        for index, chunk in enumerate(chunks):
            request, start, stop, wanted, guesses, spare_seats = chunk
            self._update_seats(chunk)
            self._first_rows[index] = tokens
            rows, tokens = slice(tokens, tokens + stop - start), tokens + stop - start
            self._token_ids[rows] = array("i", [*request.tokens[start:stop], *guesses] or [LAST_DRAWN])
            self._positions[rows] = self._counting[start:stop]
            self._seats[rows] = self._samplers[rows] = array("i", [request.seat]) * (stop - start)
            if spare_seats:
                self._samplers[tokens - len(guesses) : tokens] = array("i", spare_seats)
            self._output_rows[outputs : outputs + wanted] = self._counting[tokens - wanted : tokens]
            outputs += wanted
        self.program.run({TOKENS: tokens, SEQUENCES: len(chunks), OUTPUTS: outputs})
        return self.program.read_later(outputs, "next_tokens", "next_logprobs")

    def allow(self, seat: int, bits: Array) -> None:
        """For the next step, draw only tokens whose bits are set."""
        allowed, words = np.zeros_like(self._known), min(len(bits), len(self._known))
        allowed[:words] = bits[:words] & self._known[:words]
        self._constrained.add(seat)
        self.program.write("allowed", allowed, seat)

    def _update_seats(self, chunk: Chunk) -> None:
        request, start, stop, outputs, guesses, spare_seats = chunk
        self._page_table[request.seat, : len(request.pages)] = request.pages
        if spare_seats or self._seated.get(request.seat) != (request, start):
            self._fill([request.seat, *spare_seats], request, guesses)
        # The program counts every token that it draws, even one that the request will not keep.
        kept = int(stop >= request.length)
        if request.sampling.penalized and outputs > kept:
            self._seated.pop(request.seat, None)
        else:
            self._seated[request.seat] = request, stop

    def _fill(self, seats: list[int], request: Request, guesses: Sequence[int]) -> None:
        """Each seat after the first takes one more guess as drawn."""
        sampling = request.sampling
        self._settings[seats] = [getattr(sampling, name) for name in _SETTINGS]
        self._seeds[seats] = int(sampling.seed) % 2**64
        for seat in seats:
            self._seated.pop(seat, None)
            if seat in self._constrained and not request.constraint:
                self.program.write("allowed", self._known, seat)
                self._constrained.remove(seat)
        if sampling.penalized:
            history = np.zeros(self._vocab, np.float32)
            history[request.tokens[: request.prompt_length]] = 0.5
            np.add.at(history, request.tokens[request.prompt_length :], 1)
            self.program.write("history", history, seats[0])
            for seat, guess in zip(seats[1:], guesses, strict=False):
                history[guess] += 1
                self.program.write("history", history, seat)
