"""Products with a single row, which only stream the weights."""

from collections.abc import Sequence

from castiron.backends.gpu.frame import Frame, Tasks
from castiron.backends.gpu.kernels.matmul.parts import Part, Product
from castiron.backends.gpu.kernels.row_program import RowProgram, turned_head
from castiron.backends.gpu.maths import await_earlier
from castiron.backends.gpu.source import Value, power_of_two, tl
from castiron.backends.gpu.tile import Columns, Rows, Tile
from castiron.ir.dims import fixed
from castiron.ir.graph import Node


def _whole_row(frame: Frame, product: Product, computed: bool) -> Columns:
    mixed = computed or frame.forms[product.left.name].dtype != frame.forms[product.right.name].dtype
    return Columns.span(0, power_of_two(fixed(product.depth)), fixed(product.depth), mixed=mixed)


def trace_vector(tasks: Tasks, frame: Frame, prologue: Sequence[Node], part: Part, size: int) -> None:
    """A program asks for all its weights while the kernel before it still runs, and computes the prologue itself."""
    for task in tasks():
        row, columns = Rows.one(0), Columns.span(task * size, size, part.columns, turned_head(part.epilogue))
        spans = {each.left.name: _whole_row(frame, each, bool(prologue)) for each in part.products}
        tiles = {each: Tile(columns.as_rows(part.columns), spans[each.left.name]) for each in part.products}
        weights = {
            each: frame.fetch(each.right.name, tile, eviction_policy="evict_first")
            for each, tile in tiles.items()
            if each.right.name in frame.steady
        }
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
        for each, tile in tiles.items():
            x, inside = lefts[each.left.name].value(each.left.name), tile.columns.inside(fixed(each.depth))
            rows = weights[each]() if each in weights else frame.load(each.right.name, tile)
            total = tl.sum(rows * (x if inside is None else tl.where(inside, x, 0.0)), 1)[None, :]
            sums[each.sum] = sums[each.sum] + total if each.sum in sums else total
        epilogue.give(part.results(sums))
        epilogue.store()
