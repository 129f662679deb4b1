"""Matrix products with their prologue and epilogues, for any number of rows.

The first phase makes the left operand ready. In the second, a task takes a block of rows and a strip of columns.
Tile by tile, it sums the strip into the stack and runs the epilogue on it. A thread's tasks follow each other
through the weights, so one row streams them linearly.
"""

import math
from typing import NamedTuple

from castiron.backends.cpu.dots import AHEAD
from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.left import left_operand, products
from castiron.backends.cpu.kernels.pack import right_layout
from castiron.backends.cpu.kernels.row_program import RowProgram, head_sizes
from castiron.backends.cpu.kernels.skeleton import Skeleton, Specs
from castiron.backends.cpu.kernels.tile_product import HeldTile, is_deep, tile_product
from castiron.backends.cpu.llvm import (
    CACHE_LINE,
    F32,
    I8,
    I64,
    Value,
    ceil_div,
    loop,
    maximum,
    minimum,
    select,
    stack,
    when,
)
from castiron.ir.buffers import Panels
from castiron.ir.dims import Extent, round_up
from castiron.ir.graph import Node, Result
from castiron.ir.schedule import Kernel
from castiron.primitives import Matmul

# A block of rows and a slice of a strip's depth, with the next slice arriving, share the second-level cache.
_BLOCK_BYTES, _SLICE_BYTES = 384 << 10, 128 << 10
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 96, 264
_SHALLOW, _MOST_PANELS = 256, 8
_SUMS_BYTES = 192 << 10  # Of stack.


class _Section(NamedTuple):
    """Products whose results meet in one epilogue, as gate and up do."""

    products: list[Node]
    epilogue: list[Node]
    columns: int
    strip: int  # The columns of one task: whole panels and whole heads.

    @property
    def strips(self) -> int:
        return -(-self.columns // self.strip)


def _sections(frame: Frame, depth: Extent) -> list[_Section]:
    nodes, panel_rows = frame.kernel.nodes, frame.isa.panel_rows
    # A shallow product is mostly its epilogue, which runs faster along long rows.
    panels = min(max(_SHALLOW // depth, 1), _MOST_PANELS) if isinstance(depth, int) else 1
    groups: list[list[Node]] = []
    for node in nodes[nodes.index(products(frame.kernel)[0]) :]:
        feeding = [group for group in groups if any(name in each.outputs for each in group for name in node.inputs)]
        merged = [each for each in nodes if each is node or any(each in group for group in feeding)]
        groups = [merged, *(group for group in groups if group not in feeding)]
    sections = []
    for group in sorted(groups, key=lambda group: nodes.index(group[0])):
        cores = [node for node in group if isinstance(node.op, Matmul)]
        epilogue, columns = group[len(cores) :], frame.forms[cores[0].outputs[0]].width
        strip = min(math.lcm(panels * panel_rows, *head_sizes(frame, epilogue)), round_up(columns, panel_rows))
        sections.append(_Section(cores, epilogue, columns, strip))
    return sections


def _prefetch_epilogue(frame: Frame, section: _Section, row: Value, start: Value) -> None:
    """A strip touches a little of many rows, which the hardware does not foresee."""
    touched = {name for node in section.epilogue for name in node.inputs}
    touched.update(name for node in section.products + section.epilogue if not node.op.updates for name in node.outputs)
    for name in frame.kernel.operands:
        shape, dtype, *_ = frame.forms[name]
        if name in touched and shape == frame.forms[section.products[0].outputs[0]].shape:
            for column in range(0, section.strip, CACHE_LINE // dtype.nbytes(1)):
                frame.element(name, row, start + column).prefetch()


class _Product:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.left = frame, left_operand(frame.isa, frame.kernel, frame.forms)
        self.sections = sections = _sections(frame, self.left.depth)
        dot, tile_rows = self.left.dot, self.left.tile_rows
        self.pitch = max(section.strip * len(section.products) for section in sections)  # Of the sums.
        self.multiply_tile = tile_product(self.left, self.pitch, max(each.columns for each in sections))
        first = products(frame.kernel)[0]
        others = [node for node in products(frame.kernel) if (node.op, node.inputs[0]) != (first.op, first.inputs[0])]
        # Shallow products of other left operands, which are prepared anew for each tile.
        self.riders = {node: HeldTile(frame, node, self.pitch) for node in others}

        self.steps = ceil_div(frame.size(self.left.depth), dot.run)
        columns = max(each.strip * len(set(each.products) - self.riders.keys()) for each in sections)
        self.tiles = ceil_div(frame.size(self.left.rows), tile_rows)
        # A lone tile has nothing to reuse, so it takes slices only where they decide the rounding.
        slices = ceil_div(self.steps * dot.right_bytes * columns, _SLICE_BYTES)
        self.slices = maximum(select((self.tiles > 1) | is_deep(self.left), slices, 1), 1)
        most_tiles = max(min(_MOST_BLOCK_ROWS, _SUMS_BYTES // (4 * self.pitch)) // tile_rows, 1)
        cached_rows = maximum(_BLOCK_BYTES // maximum(self.steps * dot.left_bytes, 1), _FEWEST_BLOCK_ROWS)
        self.blocks = ceil_div(self.tiles, minimum(cached_rows // tile_rows, most_tiles))
        self.sums = stack(F32, most_tiles * tile_rows * self.pitch)
        self.tile_size = select(self.slices > 1, tile_rows * self.pitch, 0)  # With one slice, tiles can share.

    def run(self, section: _Section, block: Value, strip: Value) -> None:
        frame, left, panel_rows = self.frame, self.left, self.frame.isa.panel_rows
        start, stop = strip * section.strip, minimum((strip + 1) * section.strip, section.columns)
        first_tile, last_tile = (self.tiles * each // self.blocks for each in (block, block + 1))
        step_bytes, column_bytes = left.dot.right_bytes * panel_rows, self.steps * left.dot.right_bytes
        # While tiles take turns on a slice, each fetches a part of the next. A lone tile fetches just ahead of itself.
        lone = (last_tile - first_tile).eq(1)
        pace = select(I64(frame.size(left.rows)) > 1, ceil_div(step_bytes, last_tile - first_tile), 0)
        for part in loop(self.slices):
            first, last = (self.steps * each // self.slices for each in (part, part + 1))
            finishing = last.eq(self.steps)
            following = select(finishing, section.strip * column_bytes, last * step_bytes)
            following = select(lone, first * step_bytes + AHEAD, following)
            for index in loop(last_tile - first_tile):
                top, height, rows = left.tile(frame, first_tile + index)
                results = {  # Indexed by the output's own columns.
                    node.outputs[0]: self.sums + (index * self.tile_size + place * section.strip - start)
                    for place, node in enumerate(section.products)
                }
                for row in loop(top, select(finishing, top + height, top)):
                    _prefetch_epilogue(frame, section, row, start)
                for node in (each for each in section.products if each in self.riders):
                    with when(finishing):
                        for row in loop(height):
                            self.riders[node].fill(row, RowProgram(frame, [], top + row))
                        self.riders[node].multiply(height, node.inputs[1], (start, stop), results[node.outputs[0]])
                for node in (each for each in section.products if each not in self.riders):
                    for column in loop(start, stop, panel_rows):
                        panel = frame[node.inputs[1]].cast(I8) + column * column_bytes
                        operands = rows + first * left.step_bytes, height, panel + first * step_bytes, last - first
                        ahead = panel + following + index * (last - first) * pace
                        self.multiply_tile(*operands, results[node.outputs[0]] + column, part > 0, ahead, pace)
                for row in loop(select(finishing, height, 0)):
                    given = {name: sums + row * self.pitch for name, sums in results.items()}
                    RowProgram(frame, section.epilogue, top + row, given).store(start, stop, section.columns)


def prepare(frame: Frame) -> None:
    left_operand(frame.isa, frame.kernel, frame.forms).prepare(frame)


def multiply(frame: Frame) -> None:
    product = _Product(frame)
    strips = sum(section.strips for section in product.sections)
    for task in frame.tasks(product.blocks * strips):
        strip = task % strips
        for section in product.sections:
            with when((strip >= 0) & (strip < section.strips)):
                product.run(section, task // strips, strip)
            strip -= section.strips


def _scratch(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Result]:
    return left_operand(isa, kernel, specs).scratch()


def layouts(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Panels]:
    return {node.inputs[1]: right_layout(isa, specs[node.inputs[1]].dtype) for node in products(kernel)}


SKELETON = Skeleton((prepare, multiply), _scratch, layouts)
