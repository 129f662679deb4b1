"""Dropout masks. Each lane draws a whole word, so one pass of Philox serves 32 vectors of values."""

from collections.abc import Callable, Iterator, Sequence

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.cpu.llvm import (
    BOOL,
    I8,
    I16,
    I32,
    Index,
    Value,
    ceil_div,
    constants,
    first_lanes,
    loop,
    maximum,
    minimum,
    select,
    stack,
    when,
)
from castiron.backends.cpu.vector_math import evaluate
from castiron.ir.formula import Formula, trace
from castiron.ir.philox import random_value
from castiron.primitives import DropAlone, DropoutMask, MaskForm, ShowMask
from castiron.primitives.dropout import SAMPLE_BITS

_TASK_WORDS = 1024

Key = list[Value]  # The offset's low and high words, then the seed's.
Use = Callable[[Value, Value, list[Value], Value | None], None]  # A row, a column, their words, and how many exist.


def training_key(frame: Frame, samples: Value, key: str) -> Key:
    return [samples | frame.site.to(I32) << SAMPLE_BITS, *(frame[key][index] for index in (2, 0, 1))]


def callers_key(frame: Frame, seed: str, offset: str, *, later: Index = 0) -> Key:
    numbers = frame.number(offset) + frame.site + later, frame.number(seed)
    return [(each >> shift).to(I32) for each in numbers for shift in (0, 32)]


def draw_words(formula: Formula, words: Value, rows: Value, key: Key) -> list[Value]:
    """For each lane's word of each lane's row."""
    return evaluate(formula, *map(rows.type, (words, rows, *key)))


def kept_lanes(word: Value, column: Value, lanes: int) -> Value:
    """A mask for the vector at `column`, a multiple of `lanes`, from the word that holds its bits."""
    return (word >> (column % 32).to(I32)).view(BOOL).shuffle(range(lanes))


def draw_mask(frame: Frame) -> None:
    (node,), lanes = frame.kernel.nodes, frame.isa.lanes
    assert isinstance(node.op, DropoutMask)
    (mask,) = node.outputs
    for task in frame.tasks(ceil_div(frame.length(mask, 1), lanes)):
        inside = first_lanes(frame.length(mask, 1) - task * lanes, lanes)
        if node.op.rows is None:
            rows, samples = (frame.load(name, 0, task * lanes, inside) for name in node.inputs[:2])
            key = training_key(frame, samples, node.inputs[2])
        else:
            rows, key = constants(I32, range(lanes)) + (task * lanes).to(I32), callers_key(frame, *node.inputs)
        for word in loop(frame.length(mask)):
            (bits,) = draw_words(node.op.formula, word.to(I32), rows, key)
            frame.store(mask, word, task * lanes, bits, inside)


def _each_word(frame: Frame, formula: Formula, rows: Value, columns: Value, use: Use) -> None:
    """Words are counted across the ends of rows, so that every shape fills the lanes."""
    lanes, words, key = frame.isa.lanes, ceil_div(columns, 32), callers_key(frame, *frame.kernel.nodes[0].inputs[1:])
    places, numbers, *drawn = (stack(I32, _TASK_WORDS + lanes) for _ in range(2 + len(formula.results)))
    for task in frame.tasks(ceil_div(rows * words, _TASK_WORDS)):
        start = task * _TASK_WORDS
        count = minimum(rows * words - start, _TASK_WORDS)

        def runs(start: Value = start, count: Value = count) -> Iterator[Sequence[Value]]:
            """A row, the range of its words that are this task's, and where its word 0 would be among those."""
            for row in loop(start // words, ceil_div(start + count, words)):
                origin = row * words - start
                yield row, maximum(-origin, 0), minimum(count - origin, words), origin

        for row, first, stop, origin in runs():
            for word in loop(first, stop, lanes):
                (places + origin + word).store(constants(I32, range(lanes)) + word.to(I32))
                (numbers + origin + word).store(row.to(I32).splat(lanes))
        for index in loop(0, count, lanes):
            results = draw_words(formula, (places + index).load(lanes), (numbers + index).load(lanes), key)
            for target, result in zip(drawn, results, strict=True):
                (target + index).store(result)
        for row, first, stop, origin in runs():
            whole = columns // 32
            for word in loop(first, minimum(stop, whole)):
                use(row, word * 32, [each[origin + word] for each in drawn], None)
            with when(stop > whole):
                use(row, whole * 32, [each[origin + whole] for each in drawn], columns % 32)


def drop_alone(frame: Frame) -> None:
    (node,), lanes = frame.kernel.nodes, frame.isa.lanes
    op, x, result = node.op, node.inputs[0], node.outputs[0]
    assert isinstance(op, DropAlone)

    def drop(row: Value, column: Value, words: list[Value], count: Value | None) -> None:
        for first in range(0, 32, lanes):
            inside = None if count is None else first_lanes(count - first, lanes)
            scaled = frame.load(x, row, column + first, inside) * op.draw.scale
            kept = kept_lanes(words[0], column + first, lanes)
            frame.store(result, row, column + first, select(kept, scaled, 0.0), inside)

    _each_word(frame, op.draw.formula, frame.length(x), frame.length(x, 1), drop)


def show_mask(frame: Frame) -> None:
    (node,) = frame.kernel.nodes
    op, mask = node.op, node.outputs[0]
    assert isinstance(op, ShowMask)

    def show(row: Value, column: Value, words: list[Value], count: Value | None) -> None:
        if op.form is MaskForm.BITS:
            stored = (words[0] if count is None else words[0] & (I32(1) << count.to(I32)) - 1).view(I8)
            column, count = column // 8, None if count is None else ceil_div(count, 8)
        elif op.form is MaskForm.BYTES:
            stored = words[0].view(BOOL).to(I8)
        else:
            stored = evaluate(trace(random_value, 17), constants(I32, range(32)), *words)[0].to(I16)
        frame.element(mask, row, column).store(stored, None if count is None else first_lanes(count, stored.type.lanes))

    _each_word(frame, op.formula, frame.length(mask), frame.number(node.inputs[0]), show)


MASK, ALONE, SHOW = (Skeleton((phase,)) for phase in (draw_mask, drop_alone, show_mask))
