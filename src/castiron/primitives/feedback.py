"""Carries drawn tokens into the next step, so that the host need not have seen them when it starts that step."""

from dataclasses import dataclass

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dtypes import I32, Array
from castiron.ir.graph import Primitive, Result, require

LAST_DRAWN = -1  # As a token id: whichever token was last drawn for this seat.


@dataclass(frozen=True)
class Remember(Primitive):
    """Inputs: drawn [seats] and history [seats, vocab]; then tokens, output_rows and seats, as `Sample` has them.

    Notes each token as its seat's last, and counts it in the history. A seat with several rows gets any one of them.
    """

    updates = (0, 1)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        drawn, history, tokens, output_rows, _ = inputs
        require(drawn.shape == history.shape[:1] and tokens.shape == output_rows.shape, "cannot remember", *inputs)
        return [Result(each.shape, each.dtype) for each in (drawn, history)]

    def compute(self, *inputs: Array) -> list[Array]:
        drawn, history, tokens, output_rows, seats = inputs
        drawn[seats[output_rows]] = tokens
        history[seats[output_rows], tokens] += 1
        return [drawn, history]


@dataclass(frozen=True)
class Recall(Primitive):
    """Inputs: token_ids and seats [tokens], and drawn [seats]. Gives the ids with every `LAST_DRAWN` put in."""

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        token_ids, seats, _ = inputs
        require(token_ids.shape == seats.shape, "each token needs a seat", *inputs)
        return [Result(token_ids.shape, I32)]

    def compute(self, *inputs: Array) -> list[Array]:
        token_ids, seats, drawn = inputs
        return [np.where(token_ids == LAST_DRAWN, drawn[seats], token_ids)]
