"""A few words for each row, so one task does it all."""

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.cpu.llvm import I64, loop, select
from castiron.primitives import LAST_DRAWN


def remember(frame: Frame) -> None:
    drawn, history, tokens, output_rows, seats = frame.kernel.nodes[0].inputs
    for _ in frame.tasks(1):
        for row in loop(frame.length(tokens)):
            seat, token = frame[seats][frame[output_rows][row].to(I64)].to(I64), frame[tokens][row]
            frame[drawn][seat] = token
            frame.row(history, seat)[token.to(I64)] += 1.0


def recall(frame: Frame) -> None:
    (node,) = frame.kernel.nodes
    (token_ids, seats, drawn), (ids,) = node.inputs, node.outputs
    for _ in frame.tasks(1):
        for row in loop(frame.length(ids)):
            token = frame[token_ids][row]
            frame[ids][row] = select(token.eq(LAST_DRAWN), frame[drawn][frame[seats][row].to(I64)], token)


REMEMBER, RECALL = Skeleton((remember,)), Skeleton((recall,))
