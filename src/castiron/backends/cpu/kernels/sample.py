"""Sampling, in a few passes over the vocabulary and with no sort."""

from collections.abc import Callable

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.loss import log_sum_exp, logit_vector
from castiron.backends.cpu.kernels.skeleton import Skeleton, Specs
from castiron.backends.cpu.llvm import (
    BOOL,
    F32,
    I8,
    I32,
    I64,
    Index,
    Pointer,
    Value,
    Variable,
    call,
    constants,
    intrinsic,
    loop,
    maximum,
    minimum,
    repeat_while,
    select,
    vectors,
    when,
)  # fmt: skip
from castiron.backends.cpu.vector_math import LOG2_E, NEVER, evaluate, exp2
from castiron.ir import dtypes
from castiron.ir.dims import fixed, round_up
from castiron.ir.graph import Result
from castiron.ir.schedule import Kernel
from castiron.primitives import Sample, Setting

_TINY = 2.0**-126


def _compress(values: Value, keep: Value, target: Pointer, count: Variable) -> None:
    """Append the kept lanes to a list. The rest of a vector beyond them is overwritten with zeros."""
    words = values.view(I32)  # LLVM cannot split a long vector of floats here.
    kept = call(f"llvm.experimental.vector.compress.{words.type.suffix}", words.type, words, keep, words.type(0))
    (target + count.value).store(kept)
    count.value += intrinsic("ctpop", keep.bits()).to(I64, signed=False)


class _Row:
    """One row's scores, which become its weights. They are padded to whole vectors with values that never win."""

    def __init__(self, scratch: Pointer, vocab: int, lanes: int) -> None:
        self.lanes, self.length = lanes, round_up(vocab, lanes)
        self.values, self.band = scratch, scratch + self.length

    def total(self, values: Pointer, length: Index, term: Callable[[Value], Value]) -> Value:
        sums = Variable((F32 * self.lanes)(0))
        for first in loop(0, length, self.lanes):
            sums.value += term((values + first).load(self.lanes))
        return sums.value.sum()

    def mass(self, floor: Value) -> Value:
        return self.total(self.values, self.length, lambda weights: select(weights >= floor, weights, 0.0))

    def cut(self, floor: Value, target: Value, measure: Callable[[Value], Value]) -> Value:
        """The highest weight, not below `floor`, from which up the weights measure at least `target`.

        Bisects on the weights' bits, and keeps only those in the undecided band, which shrinks quickly.
        """
        low, high = Variable(floor.view(I32)), Variable(F32(1).view(I32) + 1)
        above, count = Variable(F32(0)), Variable(self.length)
        source = Variable(self.values.address)
        with repeat_while(lambda: high.value - low.value > 1):
            middle = (low.value + high.value) >> 1
            band, bar = Pointer(source.value, F32), middle.view(F32)
            reached = above.value + self.total(band, count.value, lambda w: select(w >= bar, measure(w), 0.0))
            enough = reached >= target
            low.value, high.value = select(enough, middle, low.value), select(enough, high.value, middle)
            above.value = select(enough, above.value, reached)
            kept = Variable(0)
            for first in loop(0, count.value, self.lanes):
                weights = (band + first).load(self.lanes)
                _compress(weights, (weights >= low.value.view(F32)) & (weights < high.value.view(F32)), self.band, kept)
            (self.band + kept.value).store((F32 * self.lanes)(0))
            count.value, source.value = kept.value, self.band.address
        return low.value.view(F32)

    def walk(self, floor: Value, point: Value) -> Value:
        """The first token at which the weights from `floor` up add to more than `point`; failing that, the last."""
        remaining, first, chosen = Variable(point), Variable(0), Variable(0)
        with repeat_while(lambda: (first.value < self.length) & (remaining.value >= 0.0)):
            weights = (self.values + first.value).load(self.lanes)
            with when((weights >= floor).any()):
                chosen.value = first.value
                remaining.value -= select(weights >= floor, weights, 0.0).sum()
            first.value += self.lanes
        # Walk back through the last vector that counted.
        token = Variable(chosen.value)
        beyond = Variable(F32(0))
        for back in loop(self.lanes):
            index = chosen.value + (self.lanes - 1 - back)
            weight = self.values[index]
            with when((weight >= floor) & (beyond.value.eq(0.0) | (beyond.value < -remaining.value))):
                token.value = index
                beyond.value += weight
        return token.value

    def first_equal(self, score: Value) -> Value:
        first = Variable(0)

        def matches() -> Value:
            return (self.values + first.value).load(self.lanes).eq(score)

        with repeat_while(lambda: (first.value < self.length - self.lanes) & ~matches().any()):
            first.value += self.lanes
        lanes = select(matches(), constants(I32, range(self.lanes)), self.lanes).fold(minimum)
        return first.value + lanes.to(I64) % self.lanes


def sample(frame: Frame) -> None:
    (node,) = frame.kernel.nodes
    tokens, logprobs = node.outputs
    logits, output_rows, positions, seats, settings, seeds, history, allowed = node.inputs
    lanes, vocab = frame.isa.lanes, frame.forms[logits].width
    for index in frame.tasks(frame.length(logits)):
        token_row = frame[output_rows][index].to(I64)
        seat = frame[seats][token_row].to(I64)
        temperature, top_k, top_p, min_p, *penalties = (frame.row(settings, seat)[each] for each in Setting)
        row = _Row(frame.row(frame.kernel.scratch[0], index), vocab, lanes)

        penalized = penalties[0].ne(1.0) | penalties[1].ne(0.0) | penalties[2].ne(0.0)
        best_scores = Variable((F32 * lanes)(NEVER))
        for first, mask in vectors(vocab, lanes):
            scores = Variable(logit_vector(frame, logits, index, first, mask))
            with when(penalized):
                seen = (frame.row(history, seat) + first).load(lanes, mask)
                (scores.value,) = evaluate(Sample.penalty, scores.value, seen, *penalties)
            permitted = (frame.row(allowed, seat).cast(I8) + first // 8).load(lanes // 8).view(BOOL)
            scores.value = select(permitted, scores.value, NEVER)
            best_scores.value = maximum(scores.value, best_scores.value)
            (row.values + first).store(scores.value)
        best_score = best_scores.value.fold(maximum)

        chosen = Variable(0)
        with when(temperature.eq(0.0)):
            chosen.value = row.first_equal(best_score)
        with when(temperature > 0.0):
            sharpness = LOG2_E / maximum(temperature, 1e-30)
            for first in loop(0, row.length, lanes):
                (row.values + first).store(exp2(((row.values + first).load(lanes) - best_score) * sharpness))
            floor = Variable(F32(_TINY))
            with when(top_k > 0.0):
                floor.value = row.cut(floor.value, top_k, lambda weights: weights.type(1))
            with when(top_p < 1.0):
                floor.value = row.cut(floor.value, top_p * row.mass(floor.value), lambda weights: weights)
            floor.value = maximum(floor.value, min_p)
            key = (frame.row(seeds, seat)[word] for word in (0, 1))
            (point,) = evaluate(Sample.draw, frame[positions][token_row], *key)
            chosen.value = row.walk(floor.value, point * row.mass(floor.value))

        chosen.value = minimum(chosen.value, vocab - 1)  # Logits that are not finite can lead into the padding.
        frame[tokens][index] = chosen.value.to(I32)
        frame[logprobs][index] = frame.row(logits, index)[chosen.value] - log_sum_exp(frame, logits, index)


def _scratch(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Result]:
    rows, vocab = specs[kernel.nodes[0].inputs[0]].shape
    return {"weights": Result((rows, 2 * round_up(fixed(vocab), isa.lanes) + isa.lanes), dtypes.F32)}


SKELETON = Skeleton((sample,), _scratch)
