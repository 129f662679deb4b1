"""Products with a single row, which only stream the weights."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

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
from castiron.ir.dims import fixed
from castiron.ir.formula import trace
from castiron.ir.graph import Node

_ONCE = "evict_first"  # Weights are read once, and must not push anything else out of the cache.
_ROUNDER = 1.5 * 2**23  # Adding this leaves a small float's nearest integer in the low bits.


def trace_vector(tasks: Tasks, frame: Frame, prologue: Sequence[Node], part: Part, size: int) -> None:
    """A program asks for all its weights while the kernel before it still runs, and computes the prologue itself."""
    for task in tasks():
        row, columns = Rows.one(0), Columns.span(task * size, size, part.covered, turned_head(part.epilogue))
        spans = {each.left.name: _whole_row(frame, each, bool(prologue)) for each in part.products}

        tiles = {each: Tile(columns.as_rows(part.columns), spans[each.left.name]) for each in part.products}
        early = {each: _request(frame, each, tile) for each, tile in tiles.items() if each.right.name in frame.steady}
        lefts = {
            name: RowProgram(frame, prologue if prologue and name in prologue[-1].outputs else (), Tile(row, span))
            for name, span in spans.items()
        }
        epilogue = RowProgram(frame, part.epilogue, Tile(row, columns))
        for program in (*lefts.values(), epilogue):
            program.load_inputs(only_steady=True)
        await_earlier(frame.target)
        for program in (*lefts.values(), epilogue):
            program.load_inputs(only_steady=False)

        sums: dict[str, Value] = {}
        for each in part.products:
            x, inside = lefts[each.left.name].whole(each.left.name), spans[each.left.name].inside(fixed(each.depth))
            times = early.get(each) or _request(frame, each, tiles[each])
            total = tl.sum(times(x if inside is None else tl.where(inside, x, 0.0)), 1)[None, :]
            sums[each.sum] = sums[each.sum] + total if each.sum in sums else total
        epilogue.give(part.results(sums))
        epilogue.store()


def _whole_row(frame: Frame, product: Product, computed: bool) -> Columns:
    mixed = computed or frame.forms[product.left.name].dtype != frame.forms[product.right.name].dtype
    return Columns.span(0, power_of_two(fixed(product.depth)), fixed(product.depth), mixed=mixed)


def _request(frame: Frame, product: Product, tile: Tile) -> Callable[[Value], Value]:
    """Issue the loads of some rows. The result multiplies them by a vector, short of summing along them."""
    if frame.forms[product.right.name].dtype in BLOCK_FORMATS:
        return _request_blocks(frame, product.right.name, tile)
    rows = frame.fetch(product.right.name, tile, eviction_policy=_ONCE)
    return lambda x: rows() * x


def _request_blocks(frame: Frame, name: str, tile: Tile) -> Callable[[Value], Value]:
    """Unpacking codes to floats would take longer than reading them. So the vector becomes 16-bit integers."""
    format, groups = BLOCK_FORMATS[frame.forms[name].dtype], tile.columns.size // GROUP
    # With its alignment hidden, a thread takes one group of every row, and so needs only one group of the vector.
    addresses, inside = frame.field_addresses(name, tile)
    addresses = [tl.multiple_of(each, [1, 1]) for each in addresses]
    unpack = frame.fetch_groups(name, tile, addresses, inside, eviction_policy=_ONCE)

    def times(x: Value) -> Value:
        x = tl.reshape(x, [1, groups, GROUP])
        step = tl.max(evaluate(trace(q8_0.magnitude, 1), x)[0], 2).to(tl.float32, bitcast=True) * (1 / 32767)
        codes = as_word(tl.fma(x, tl.where(step > 1e-37, 1.0 / step, 0.0)[:, :, None], _ROUNDER))
        low, high = split(tl.reshape(codes, [1, groups, GROUP // 2, 2]))
        pairs = deinterleave(low & 0xFFFF | high << 16, [1, groups], GROUP // 2)

        def dot(words: Mapping[int, Value], total: Value) -> Value:
            for (index, word), half in itertools.product(words.items(), (0, 1)):
                total = byte_dot(frame.target, pairs[2 * index + half], word, half, total)
            return total

        group, terms = unpack(), []
        for scale, run in zip(group.scales, group.runs, strict=True):
            plain = dot(dict.fromkeys(run, tl.full([1, groups], EACH_BYTE, tl.uint32)), tl.zeros([1, groups], tl.int32))
            exact = dot(
                {index: group.words[index] for index in run},
                tl.broadcast_to(plain * -format.zero, [tile.rows.size, groups]),
            )
            terms += [exact.to(tl.float32) * scale, *(plain.to(tl.float32) * bias for bias in group.biases)]
        # A load that never happens. Triton lays a result out like the last load that leads to it, and must take ours.
        never = tl.full([1, groups], tl.program_id(0), tl.int32) < 0
        anchor = tl.load(addresses[0], never, other=as_word(reduce(operator.add, terms)))
        return anchor.to(tl.float32, bitcast=True) * step

    return times
