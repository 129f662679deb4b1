"""A few words for each row."""

from collections.abc import Iterator

from castiron.backends.gpu.frame import Launch, Tasks, masked_load
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.source import ceil_div, tl
from castiron.ir.dims import Sizes
from castiron.primitives import LAST_DRAWN

_ROWS = 128


class RememberKernel(Skeleton):
    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        yield Launch.of(self._remember, tasks=ceil_div(self.rows(self.node.inputs[2], sizes), _ROWS))

    def _remember(self, tasks: Tasks) -> None:
        frame, (drawn, history, tokens, output_rows, seats) = self.frame, self.node.inputs
        for task in tasks():
            rows = task * _ROWS + tl.arange(0, _ROWS)
            live = rows < frame.length(tokens)
            seat = masked_load(frame[seats] + masked_load(frame[output_rows] + rows, live), live)
            token = masked_load(frame[tokens] + rows, live)
            tl.store(frame[drawn] + seat, token, live)
            tl.atomic_add(frame.row(history, seat) + token, 1.0, live, sem="relaxed")


class RecallKernel(Skeleton):
    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        yield Launch.of(self._recall, tasks=ceil_div(self.rows(self.node.outputs[0], sizes), _ROWS))

    def _recall(self, tasks: Tasks) -> None:
        frame, (token_ids, seats, drawn), (ids,) = self.frame, self.node.inputs, self.node.outputs
        for task in tasks():
            rows = task * _ROWS + tl.arange(0, _ROWS)
            live = rows < frame.length(ids)
            token, seat = (masked_load(frame[name] + rows, live) for name in (token_ids, seats))
            tl.store(frame[ids] + rows, tl.where(token.eq(LAST_DRAWN), tl.load(frame[drawn] + seat), token), live)
