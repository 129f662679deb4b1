"""Sampling. Many programs survey blocks of a row; then one lists the tokens that can still win, and draws."""

from collections.abc import Callable, Iterator
from enum import IntEnum

from castiron.backends.gpu.frame import Frame, Launch, Tasks, masked_load
from castiron.backends.gpu.instructions import LOG2_E, await_earlier
from castiron.backends.gpu.kernels.loss import load_logits
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.backends.gpu.maths import NEVER, as_word, evaluate
from castiron.backends.gpu.source import Term, Value, Variable, ceil_div, loop, power_of_two, repeat_while, tl, when
from castiron.backends.gpu.tile import Columns, Rows, Tile
from castiron.ir.dims import Sizes, round_up
from castiron.primitives import Sample, Setting

_TINY, _MOST_BLOCKS, _LIST_BLOCK = 2.0**-126, 128, 8192


class _Fact(IntEnum):
    """What is noted of each block."""

    PEAK = 0  # Of the logits.
    SUM = 1  # Of exp(logit - peak).
    BEST = 2  # Of the scores.
    TOKEN = 3  # The first with the best score.
    MASS = 4  # Of the weights, if the best score's is 1.


class _Row:
    """A row's settings. They are inputs, so they can be read before the logits are ready."""

    def __init__(self, frame: Frame, index: Value) -> None:
        self._frame, self.index = frame, index
        self._logits, output_rows, positions, seats, settings, seeds, *self._state = frame.kernel.nodes[0].inputs
        token_row = tl.load(frame[output_rows] + index)
        self._seat = tl.load(frame[seats] + token_row)
        chosen = [tl.load(frame.row(settings, self._seat) + int(each)) for each in Setting]
        self.temperature, self.top_k, self.top_p, self.min_p, *self._penalties = chosen
        key = tl.load(frame[positions] + token_row), *(tl.load(frame.row(seeds, self._seat) + word) for word in (0, 1))
        (self.point,) = evaluate(Sample.draw, *map(as_word, key))
        self._sharpness = LOG2_E / tl.maximum(self.temperature, 1e-30)

    def scores(self, first: Value, count: int) -> tuple[Value, Value, Value]:
        """Some tokens, their logits, and those after penalties and the mask."""
        frame, (history, allowed), (repetition, presence, frequency) = self._frame, self._state, self._penalties
        vocab = frame.forms[self._logits].width
        columns = Columns.span(first, count, vocab)
        tokens, logits = columns.indices, load_logits(frame, self._logits, Tile(Rows.one(self.index), columns))
        words = masked_load(frame.row(allowed, self._seat) + tokens // 32, tokens < vocab)
        scores = Variable(logits)
        with when(repetition.ne(1.0) | presence.ne(0.0) | frequency.ne(0.0)):
            seen = frame.load(history, Tile(Rows.one(self._seat), columns))
            (scores.value,) = evaluate(Sample.penalty, logits, seen, *self._penalties)
        permitted = tl.where((words >> tokens % 32 & 1).ne(0), scores.value, NEVER)
        return tl.reshape(tokens, [count]), tl.reshape(logits, [count]), tl.reshape(permitted, [count])

    def weigh(self, scores: Value, best: Value) -> Value:
        return tl.exp2((scores - best) * self._sharpness)


class _Candidates:
    """Tokens and their weights, in the order of their ids."""

    def __init__(self, weights: Value, tokens: Value, block: int) -> None:
        self._weights, self._tokens, self._block, self._count = weights, tokens, block, Variable(0)

    def extend(self, tokens: Value, weights: Value, keep: Value) -> None:
        places = self._count.value + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(self._weights + places, weights, keep)
        tl.store(self._tokens + places, tokens, keep)
        self._count.value += tl.sum(keep.to(tl.int32), 0)

    def close(self) -> None:
        """With zeros after its end, the list can be read in whole vectors."""
        tl.store(self._weights + self._count.value + tl.arange(0, 16), 0.0)
        tl.debug_barrier()

    def _blocks(self) -> Iterator[tuple[Value, Value]]:
        for first in loop(0, self._count.value, self._block):
            places = first + tl.arange(0, self._block)
            yield places, masked_load(self._weights + places, places < ceil_div(self._count.value, 16) * 16)

    def totals(self, floors: list[Value], measure: Callable[[Value], Term] = lambda weights: weights) -> list[Value]:
        """Of the weights from each floor up."""
        runs = self._block // 4
        sums = [Variable(tl.zeros([runs], tl.float32)) for _ in floors]
        for _, weights in self._blocks():
            for total, floor in zip(sums, floors, strict=True):
                total.value += tl.sum(tl.reshape(tl.where(weights >= floor, measure(weights), 0.0), [runs, 4]), 1)
        return [tl.sum(each.value, 0) for each in sums]

    def cut(self, floor: Value, target: Value, measure: Callable[[Value], Term]) -> Value:
        """The highest weight, not below `floor`, from which up the weights measure at least `target`."""
        low, high = Variable(floor.to(tl.int32, bitcast=True)), Variable(0x3F800001)  # Just above 1.
        with repeat_while(lambda: high.value - low.value > 1):
            # Three bars at a time: more would take longer than reading the list.
            bars = [low.value + ((high.value - low.value) // 2 * part + 1) // 2 for part in (1, 2, 3)]
            totals = self.totals([bar.to(tl.float32, bitcast=True) for bar in bars], measure)
            for bar, total in zip(bars, totals, strict=True):
                low.value = tl.where((total >= target) & (bar < high.value), bar, low.value)
                high.value = tl.where(total >= target, high.value, tl.minimum(bar, high.value))
        return low.value.to(tl.float32, bitcast=True)

    def walk(self, floor: Value, point: Value) -> Value:
        """The first token at which the weights from `floor` up add to more than `point`; failing that, the last."""
        before, passed, last = Variable(0.0), Variable(self._count.value), Variable(0)
        for places, weights in self._blocks():
            kept = weights >= floor
            reached = before.value + tl.cumsum(tl.where(kept, weights, 0.0), 0)
            passed.value = tl.min(tl.where(kept & (reached > point), tl.minimum(places, passed.value), passed.value), 0)
            last.value, before.value = tl.max(tl.where(kept, places, last.value), 0), tl.max(reached, 0)
        return tl.load(self._tokens + tl.minimum(passed.value, last.value))


class SampleKernel(Skeleton):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        rows, self._vocab = frame.forms[self.node.inputs[0]].shape[0], frame.forms[self.node.inputs[0]].width
        whole = power_of_two(self._vocab)
        self._block = max(min(whole, 1024), whole // _MOST_BLOCKS)
        self._blocks = ceil_div(self._vocab, self._block)
        self._facts = frame.reserve("facts", (rows, len(_Fact) * self._blocks))
        self._weights = frame.reserve("weights", (rows, round_up(self._vocab, 16) + 16))
        self._tokens = frame.reserve("tokens", (rows, self._vocab), frame.forms[self.node.outputs[0]].dtype)

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        rows = self.rows(self.node.inputs[0], sizes)
        yield Launch.of(self._survey, tasks=rows * self._blocks, early=True)
        yield Launch.of(self._choose, tasks=rows, warps=16, early=True)

    def _survey(self, tasks: Tasks) -> None:
        for task in tasks():
            row, block = _Row(self.frame, task // self._blocks), task % self._blocks
            await_earlier(self.frame.target)
            tokens, logits, scores = row.scores(block * self._block, self._block)
            peak, best = tl.max(logits, 0), tl.max(scores, 0)
            token = tl.min(tl.where(scores.eq(best), tokens, self._vocab), 0).to(tl.float32)
            facts = peak, tl.sum(tl.exp(logits - peak), 0), best, token, tl.sum(row.weigh(scores, best), 0)
            for fact, value in zip(_Fact, facts, strict=True):
                tl.store(self.frame.row(self._facts, row.index) + int(fact) * self._blocks + block, value)

    def _choose(self, tasks: Tasks) -> None:
        frame, (tokens, logprobs) = self.frame, self.node.outputs
        for index in tasks():
            row, blocks = _Row(frame, index), tl.arange(0, power_of_two(self._blocks))
            await_earlier(frame.target)
            start, live = frame.row(self._facts, index) + blocks, blocks < self._blocks
            peaks, sums, bests, firsts, masses = (
                tl.load(start + int(fact) * self._blocks, live, other=NEVER * (fact in (_Fact.PEAK, _Fact.BEST)))
                for fact in _Fact
            )
            peak, best = tl.max(peaks, 0), tl.max(bests, 0)
            chosen = Variable(tl.min(tl.where(bests.eq(best), firsts.to(tl.int32), self._vocab), 0))
            with when(row.temperature > 0.0):
                chosen.value = self._draw(row, best, row.weigh(bests, best), masses)
            token = tl.minimum(tl.maximum(chosen.value, 0), self._vocab - 1)  # Whatever NaN has led to.
            log_sum = peak + tl.log(tl.sum(sums * tl.exp(peaks - peak), 0))
            tl.store(frame[tokens] + index, token)
            tl.store(frame[logprobs] + index, tl.load(frame.row(self.node.inputs[0], index) + token) - log_sum)

    def _draw(self, row: _Row, best: Value, tops: Value, masses: Value) -> Value:
        """`tops` holds each block's highest weight."""
        counted, weighed, whole = row.top_k > 0.0, row.top_p < 1.0, tl.sum(masses * tops, 0)
        # No token below these bounds can pass: k blocks beat it, or all such tokens weigh less than is cut away.
        rivals = tl.sum((tops[None, :] >= tops[:, None]).to(tl.float32), 1)
        by_count = tl.max(tl.where(rivals >= row.top_k, tops, 0.0), 0)
        by_mass = (1.0 - row.top_p) * whole * (0.5 / self._vocab)
        floor = Variable(tl.maximum(tl.where(counted, by_count, tl.where(weighed, by_mass, row.min_p)), _TINY))

        block = max(min(_LIST_BLOCK, power_of_two(self._vocab)), self._block, 4)
        candidates = _Candidates(
            self.frame.row(self._weights, row.index), self.frame.row(self._tokens, row.index), block
        )
        starts = tl.arange(0, power_of_two(self._blocks)) * self._block
        for first in loop(0, self._vocab, block):
            with when(tl.max(tl.where((starts >= first) & (starts < first + block), tops, 0.0), 0) >= floor.value):
                tokens, _, scores = row.scores(first, block)
                weights = row.weigh(scores, best)
                candidates.extend(tokens, weights, (weights >= floor.value) & (tokens < self._vocab))
        candidates.close()

        with when(counted):
            floor.value = candidates.cut(floor.value, row.top_k, lambda weights: 1.0)
        with when(weighed):
            target = row.top_p * tl.where(counted, candidates.totals([floor.value])[0], whole)
            floor.value = candidates.cut(floor.value, target, lambda weights: weights)
        floor.value = tl.maximum(floor.value, row.min_p)
        return candidates.walk(floor.value, row.point * candidates.totals([floor.value])[0])
