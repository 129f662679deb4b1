"""Products with a single row, which only stream the weights."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce

from castiron.backends.gpu.frame import Frame, Tasks
from castiron.backends.gpu.instructions import await_earlier, byte_dot
from castiron.backends.gpu.kernels.matmul.parts import Part, Product
from castiron.backends.gpu.kernels.row_program import RowProgram, turned_head
from castiron.backends.gpu.maths import as_word, deinterleave, evaluate
from castiron.backends.gpu.source import Value, power_of_two, split, tl
from castiron.backends.gpu.tile import Columns, Rows, Tile
from castiron.formats import BLOCK_FORMATS, q8_0
from castiron.formats.base import GROUP
from castiron.formats.codes import EACH_BYTE
from castiron.ir.dims import fixed, round_up
from castiron.ir.formula import trace
from castiron.ir.graph import Node

_ONCE = "evict_first"  # Weights are read once, and must not push anything else out of the cache.
_ROUNDER = 1.5 * 2**23  # Adding this leaves a small float's nearest integer in the low bits.

Times = Callable[["_Vector"], Value]  # Multiplies some rows by a vector, short of summing along them.


def trace_vector(tasks: Tasks, frame: Frame, prologue: Sequence[Node], part: Part, size: int, rounds: int) -> None:
    """A program computes the prologue itself, and takes `size` columns in each round.

    It asks for the first round's weights while the kernel before it still runs, and for the next before each.
    """
    for task in tasks():
        row, spans = Rows.one(0), {each.left.name: _whole_row(frame, each, bool(prologue)) for each in part.products}
        reach, head = round_up(part.covered, size * rounds), turned_head(part.epilogue)
        turns = [Columns.span((task * rounds + index) * size, size, part.covered, head) for index in range(rounds)]
        turns = [each._replace(reach=max(each.reach, reach)) for each in turns]
        epilogues = [RowProgram(frame, part.epilogue, Tile(row, columns)) for columns in turns]

        asked = _request(
            frame, [each for each in part.products if each.right.name in frame.steady], part, turns[0], spans
        )
        lefts = {
            name: RowProgram(frame, prologue if prologue and name in prologue[-1].outputs else (), Tile(row, span))
            for name, span in spans.items()
        }
        for program in (*lefts.values(), epilogues[0]):
            program.load_inputs(only_steady=True)
        await_earlier(frame.target)
        for program in (*lefts.values(), epilogues[0]):
            program.load_inputs(only_steady=False)
        asked |= _request(frame, [each for each in part.products if each not in asked], part, turns[0], spans)

        vectors = {name: _Vector(frame, name, lefts[name].whole(name), span) for name, span in spans.items()}
        for index, epilogue in enumerate(epilogues, 1):
            arrived, sums = asked, dict[str, Value]()
            if index < rounds:
                asked = _request(frame, part.products, part, turns[index], spans)
                epilogues[index].load_inputs(only_steady=False)
            for each in part.products:
                total = tl.sum(arrived[each](vectors[each.left.name]), 1)[None, :]
                sums[each.sum] = sums[each.sum] + total if each.sum in sums else total
            epilogue.give(part.results(sums))
            epilogue.store()


def _whole_row(frame: Frame, product: Product, computed: bool) -> Columns:
    mixed = computed or frame.forms[product.left.name].dtype != frame.forms[product.right.name].dtype
    return Columns.span(0, power_of_two(fixed(product.depth)), fixed(product.depth), mixed=mixed)


class _Vector:
    """Unpacking a block format to floats would take longer than reading it. So for those it becomes 16-bit integers."""

    def __init__(self, frame: Frame, name: str, values: Value, span: Columns) -> None:
        inside = span.inside(frame.forms[name].width)
        self._target, self._groups = frame.target, span.size // GROUP
        self.values = values if inside is None else tl.where(inside, values, 0.0)

    @cached_property
    def _quantised(self) -> tuple[Value, list[Value]]:
        """Each group's step, and its codes two to a word. All are [1, groups]."""
        x = tl.reshape(self.values, [1, self._groups, GROUP])
        step = tl.max(evaluate(trace(q8_0.magnitude, 1), x)[0], 2).to(tl.float32, bitcast=True) * (1 / 32767)
        codes = as_word(tl.fma(x, tl.where(step > 1e-37, 1.0 / step, 0.0)[:, :, None], _ROUNDER))
        low, high = split(tl.reshape(codes, [1, self._groups, GROUP // 2, 2]))
        return step, deinterleave(low & 0xFFFF | high << 16, [1, self._groups], GROUP // 2)

    @property
    def step(self) -> Value:
        return self._quantised[0]

    def dot(self, words: Mapping[int, Value], total: Value) -> Value:
        """Adds the products with some of a group's words of codes."""
        for (index, word), half in itertools.product(words.items(), (0, 1)):
            total = byte_dot(self._target, self._quantised[1][2 * index + half], word, half, total)
        return total

    def sum(self, run: range) -> Value:
        ones = tl.full([1, self._groups], EACH_BYTE, tl.uint32)
        return self.dot(dict.fromkeys(run, ones), tl.zeros([1, self._groups], tl.int32))


def _request(
    frame: Frame, products: Sequence[Product], part: Part, columns: Columns, spans: Mapping[str, Columns]
) -> dict[Product, Times]:
    """Issue the loads of the weights for some columns."""

    def request(name: str, tile: Tile) -> Times:
        if frame.forms[name].dtype in BLOCK_FORMATS:
            return _request_blocks(frame, name, tile)
        rows = frame.fetch(name, tile, eviction_policy=_ONCE)
        return lambda x: rows() * x.values

    return {
        each: request(each.right.name, Tile(columns.as_rows(part.columns), spans[each.left.name])) for each in products
    }


def _request_blocks(frame: Frame, name: str, tile: Tile) -> Times:
    format, shape = BLOCK_FORMATS[frame.forms[name].dtype], [tile.rows.size, tile.columns.size // GROUP]
    # Told that every field runs along the row and is not aligned, Triton gives a thread one group of every row. It
    # then needs only one group of the vector.
    addresses, inside = frame.field_addresses(name, tile)
    addresses = [tl.max_contiguous(tl.multiple_of(each, [1, 1]), [1, min(shape[1], 2)]) for each in addresses]
    unpack = frame.fetch_groups(name, tile, addresses, inside, eviction_policy=_ONCE)

    def times(x: _Vector) -> Value:
        group, terms = unpack(), []
        for scale, run in zip(group.scales, group.runs, strict=True):
            plain = x.sum(run)
            exact = x.dot({index: group.words[index] for index in run}, tl.broadcast_to(plain * -format.zero, shape))
            terms += [exact.to(tl.float32) * scale, *(plain.to(tl.float32) * bias for bias in group.biases)]
        # A load that never happens. Triton lays a result out like the last load that leads to it, and must take ours.
        never = tl.full([1, shape[1]], tl.program_id(0), tl.int32) < 0
        anchor = tl.load(addresses[0], never, other=as_word(reduce(operator.add, terms)))
        return anchor.to(tl.float32, bitcast=True) * x.step

    return times
