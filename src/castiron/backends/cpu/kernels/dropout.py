"""Dropout masks. Each lane draws a whole word, so one pass of Philox serves 32 vectors of values."""

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.cpu.llvm import BOOL, I32, Pointer, Value, ceil_div, first_lanes, loop
from castiron.backends.cpu.vector_math import evaluate
from castiron.primitives import Draw, DropoutMask
from castiron.primitives.dropout import SAMPLE_BITS


def draw_words(frame: Frame, draw: Draw, words: Value, rows: Value, samples: Value, key: Pointer) -> Value:
    """The keep bits of each lane's word of each lane's row."""
    lanes = I32 * frame.isa.lanes
    offset = lanes(samples) | frame.site.to(I32) << SAMPLE_BITS
    return evaluate(draw.formula, lanes(words), rows, offset, *(lanes(key[index]) for index in (2, 0, 1)))[0]


def kept_lanes(word: Value, column: Value, lanes: int) -> Value:
    """A mask for the vector at `column`, a multiple of `lanes`, from the word that holds its bits."""
    return (word >> (column % 32).to(I32)).view(BOOL).shuffle(range(lanes))


def draw_mask(frame: Frame) -> None:
    (node,), lanes = frame.kernel.nodes, frame.isa.lanes
    assert isinstance(node.op, DropoutMask)
    (positions, samples, key), (mask,) = node.inputs, node.outputs
    for task in frame.tasks(ceil_div(frame.length(positions), lanes)):
        inside = first_lanes(frame.length(positions) - task * lanes, lanes)
        rows, indices = ((frame[name] + task * lanes).load(lanes, inside) for name in (positions, samples))
        for word in loop(frame.length(mask)):
            bits = draw_words(frame, node.op.draw, word.to(I32), rows, indices, frame[key])
            (frame.row(mask, word) + task * lanes).store(bits, inside)


SKELETON = Skeleton((draw_mask,))
