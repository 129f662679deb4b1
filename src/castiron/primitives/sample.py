"""Choosing the next token."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dtypes import F32, I32, Array
from castiron.ir.formula import NUMPY, trace
from castiron.ir.functions import penalize
from castiron.ir.graph import Primitive, Result, require
from castiron.ir.philox import uniform


class Setting(IntEnum):
    """The columns of `settings`."""

    TEMPERATURE = 0  # 0 takes the first of the best tokens.
    TOP_K = 1  # 0 is off.
    TOP_P = 2
    MIN_P = 3
    REPETITION_PENALTY = 4
    PRESENCE_PENALTY = 5
    FREQUENCY_PENALTY = 6


@dataclass(frozen=True)
class Sample(Primitive):
    """Applies penalties, the mask, temperature, top-k, top-p and min-p, in that order, and draws a token.

    Tokens that tie at a cut all stay. The draw walks the kept tokens in the order of their ids, to a point that
    depends on the seed and the position alone.

    Inputs: logits [rows, vocab]; output_rows [rows], the token that each row follows; positions and seats [tokens];
    and for each seat its settings [seats, Setting], seeds [seats, 2], history [seats, vocab] (see `penalize`;
    ignored if no penalty is set) and allowed [seats, ceil(vocab / 32)], a bit for each token.
    Outputs [rows]: the tokens, and their log-probabilities under the unaltered logits.
    """

    penalty = trace(penalize, 5)
    draw = trace(uniform, 3)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        logits, output_rows, positions, seats, settings, seeds, history, allowed = inputs
        rows, vocab = logits.shape
        per_seat = [(settings.shape[0], width) for width in (len(Setting), 2, vocab, (vocab + 31) // 32)]
        fits = [each.shape for each in (settings, seeds, history, allowed)] == per_seat
        require(fits and output_rows.shape == (rows,) and positions.shape == seats.shape, "cannot sample", *inputs)
        return [Result((rows,), I32), Result((rows,), F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        logits, output_rows, positions, seats, settings, seeds, history, allowed = inputs
        tokens = np.empty(len(logits), np.int32)
        for row, (seat, position) in enumerate(zip(seats[output_rows], positions[output_rows], strict=True)):
            scores, penalties = logits[row], settings[seat, Setting.REPETITION_PENALTY :]
            if penalties.tolist() != [1, 0, 0]:
                (scores,) = self.penalty.evaluate(NUMPY, scores, history[seat], *penalties)
            mask = np.unpackbits(allowed[seat].view(np.uint8), count=len(scores), bitorder="little")
            (point,) = self.draw.evaluate(NUMPY, *np.array([position, *seeds[seat]]).view(np.uint32)[:, None])
            tokens[row] = _choose(np.where(mask, scores, -np.inf), point[0], *settings[seat, : Setting.MIN_P + 1])
        shifted = logits - logits.max(-1, keepdims=True)
        return [tokens, shifted[np.arange(len(tokens)), tokens] - np.log(np.exp(shifted).sum(-1))]


def _choose(scores: Array, point: float, temperature: float, top_k: float, top_p: float, min_p: float) -> int:
    if temperature == 0:
        return int(scores.argmax())
    weights = np.exp((scores.astype(np.float64) - scores.max()) / temperature)
    ranked = np.sort(weights)[::-1]
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[int(top_k) - 1]]
    mass = ranked.cumsum()
    cut = max(ranked[min(np.searchsorted(mass, top_p * mass[-1]), len(ranked) - 1)], min_p)
    walk = np.where(weights >= cut, weights, 0).cumsum()
    return int(np.searchsorted(walk, point * walk[-1], side="right"))
