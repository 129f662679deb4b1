"""Matrix products with their prologue and epilogues, for any number of rows.

The first phase runs the prologue and stores its rows in the form that the weights' `Dot` reads. In the second, a
task takes a block of rows and a strip of columns: it sums the strip into the stack, one panel at a time, and then
runs the epilogue on it. A thread's tasks follow each other through the weights, so one row streams them linearly.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain

from castiron.backends.cpu.dots import CHUNK, Dot, dot_for
from castiron.backends.cpu.frame import Form, Frame
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.row_program import Piece, RowProgram, head_sizes
from castiron.backends.cpu.kernels.rows import row_tasks
from castiron.backends.cpu.kernels.skeleton import Skeleton, Specs
from castiron.backends.cpu.llvm import (
    CACHE_LINE,
    F32,
    I8,
    Pointer,
    Value,
    Variable,
    ceil_div,
    first_lanes,
    loop,
    minimum,
    select,
    specialize,
    stack,
    subroutine,
    when,
)  # fmt: skip
from castiron.ir.buffers import BufferSpec, Panels
from castiron.ir.dims import fixed, round_up
from castiron.ir.dtypes import U8
from castiron.ir.graph import Node, Result
from castiron.ir.schedule import Kernel
from castiron.primitives import Matmul

# A block of rows and a slice of a panel, with the next slice arriving, share the second-level cache.
_BLOCK_BYTES, _SLICE_BYTES = 384 << 10, 128 << 10
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 96, 264
_SUMS_BYTES = 192 << 10  # Of stack.


def weight_layout(isa: Isa, weight: BufferSpec) -> Panels:
    return Panels(isa.panel_rows, dot_for(isa, weight.dtype, fixed(weight.shape[1])).run)


def _left_pitch(dot: Dot, depth: int) -> int:
    """An odd number of cache lines, so that a tile's rows never crowd into one cache set."""
    return round_up(round_up(depth, CHUNK) // dot.run * dot.left_bytes, CACHE_LINE) | CACHE_LINE


def _products(kernel: Kernel) -> list[Node]:
    return [node for node in kernel.nodes if isinstance(node.op, Matmul)]


def _left_operand(isa: Isa, kernel: Kernel, buffers: Specs | Mapping[str, Form]) -> tuple[str, int, Dot]:
    op, (x, weight), _ = _products(kernel)[0]
    assert isinstance(op, Matmul)
    depth = fixed(buffers[x].shape[1])
    return x, depth, dot_for(isa, buffers[weight].dtype, depth, op.precise)


def prepare(frame: Frame) -> None:
    (x, depth, dot), lanes = _left_operand(frame.isa, frame.kernel, frame.forms), frame.isa.lanes
    prologue = list(frame.kernel.nodes[: frame.kernel.nodes.index(_products(frame.kernel)[0])])
    for row in row_tasks(frame, frame.length(x), depth):
        program, target = RowProgram(frame, prologue, row), frame.row(frame.kernel.scratch[0], row)
        for first in loop(0, depth, CHUNK):
            columns = [first + offset for offset in range(0, CHUNK, lanes)]
            pieces = [Piece(c, 0, lanes, first_lanes(depth - c, lanes) if depth % CHUNK else None) for c in columns]
            dot.prepare([program.value(x, piece, {}) for piece in pieces], target + dot.left_size(first))


@dataclass
class _Section:
    """Products whose results meet in one epilogue, as gate and up do."""

    products: list[Node]
    epilogue: list[Node]
    columns: int
    strip: int  # The columns of one task: whole panels and whole heads.

    @property
    def strips(self) -> int:
        return -(-self.columns // self.strip)


def _sections(frame: Frame) -> list[_Section]:
    nodes = frame.kernel.nodes
    groups: list[list[Node]] = []
    for node in nodes[nodes.index(_products(frame.kernel)[0]) :]:
        feeding = [group for group in groups if any(name in each.outputs for each in group for name in node.inputs)]
        merged = [each for each in nodes if each is node or any(each in group for group in feeding)]
        groups = sorted([merged, *(group for group in groups if group not in feeding)], key=lambda g: nodes.index(g[0]))
    sections = []
    for group in groups:
        products = [node for node in group if isinstance(node.op, Matmul)]
        epilogue, columns = group[len(products) :], frame.forms[products[0].outputs[0]].width
        strip = min(
            math.lcm(frame.isa.panel_rows, *head_sizes(frame, epilogue)), round_up(columns, frame.isa.panel_rows)
        )
        sections.append(_Section(products, epilogue, columns, strip))
    return sections


def _tile_product(dot: Dot, depth: int, sums_pitch: int) -> Callable[..., None]:
    isa, pitch = dot.isa, _left_pitch(dot, depth)
    step_bytes = dot.right_bytes * isa.panel_rows

    def multiply_tile(
        left: Pointer,
        rows: Value,
        panel: Pointer,
        steps: Value,
        sums: Pointer,
        resume: Value,
        ahead: Pointer,
        pace: Value,
    ) -> None:
        """sums[rows, panel's rows] = left @ panel, added to what is there if `resume`.

        Meanwhile, each step prefetches `pace` more bytes from `ahead` on.
        """
        for height in specialize(rows, range(1, dot.tile_rows(isa.panel_vectors) + 1)):
            places = [
                [sums + (r * sums_pitch + v * isa.lanes) for v in range(isa.panel_vectors)] for r in range(height)
            ]
            tile = [[Variable(select(resume, place.load(isa.lanes), 0.0)) for place in row] for row in places]
            for step in loop(steps):
                for offset in [0] if step_bytes <= 2 * CACHE_LINE else loop(0, pace, CACHE_LINE):
                    (ahead + step * pace + offset).prefetch()
                lefts = [left + step * dot.left_bytes + row * pitch for row in range(height)]
                dot.step(tile, lefts, panel + step * step_bytes, [None] * isa.panel_vectors)
            for place, total in zip(chain(*places), chain(*tile), strict=True):
                place.store(total.value)

    return subroutine(multiply_tile)


def multiply(frame: Frame) -> None:
    (x, depth, dot), sections = _left_operand(frame.isa, frame.kernel, frame.forms), _sections(frame)
    panel_rows, tile_rows = frame.isa.panel_rows, dot.tile_rows(frame.isa.panel_vectors)
    widest = max(section.strip * len(section.products) for section in sections)
    multiply_tile, pitch = _tile_product(dot, depth, widest), _left_pitch(dot, depth)

    steps, step_bytes = depth // dot.run, dot.right_bytes * panel_rows
    slices = -(-steps * dot.right_bytes * widest // _SLICE_BYTES)
    slice_steps = -(-steps // slices)
    cached_rows = min(max(_BLOCK_BYTES // pitch, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
    block_tiles = max(min(cached_rows, _SUMS_BYTES // (4 * widest)) // tile_rows, 1)
    tile_size = tile_rows * widest if slices > 1 else 0  # With one slice, no sums outlive their tile.
    all_sums = stack(F32, block_tiles * tile_size or tile_rows * widest)

    def run_strip(section: _Section, start: Value, first_tile: Value, last_tile: Value) -> None:
        stop = minimum(start + section.strip, section.columns)
        # While tiles take turns on a slice, each fetches a part of the next. A lone tile streams the weights, and
        # the hardware does that better unaided.
        pace = select(last_tile - first_tile > 1, ceil_div(step_bytes, last_tile - first_tile), 0)
        for first in loop(0, steps, slice_steps):
            count = minimum(steps - first, slice_steps)
            last = first + count >= steps
            for tile in loop(first_tile, last_tile):
                top, bottom = all_rows * tile // tiles, all_rows * (tile + 1) // tiles
                left, sums = frame.row(frame.kernel.scratch[0], top), all_sums + (tile - first_tile) * tile_size
                results = {
                    node.outputs[0]: sums + (index * section.strip - start)
                    for index, node in enumerate(section.products)
                }
                for node in section.products:
                    for column in loop(start, stop, panel_rows):
                        panel = frame[node.inputs[1]].cast(I8) + column * dot.dtype.nbytes(depth)
                        following = panel + select(
                            last, section.strip * dot.dtype.nbytes(depth), (first + count) * step_bytes
                        )
                        multiply_tile(
                            left + first * dot.left_bytes, bottom - top, panel + first * step_bytes, count,
                            results[node.outputs[0]] + column, first > 0,
                            following + (tile - first_tile) * count * pace, pace,
                        )  # fmt: skip
                for row in loop(select(last, bottom - top, 0)):
                    given = {name: result + row * widest for name, result in results.items()}
                    RowProgram(frame, section.epilogue, top + row, given).store(start, stop, section.columns)

    all_rows, strips = frame.length(x), sum(section.strips for section in sections)
    tiles = ceil_div(all_rows, tile_rows)
    blocks = ceil_div(tiles, block_tiles)
    for task in frame.tasks(blocks * strips):
        block, strip = task // strips, task % strips
        for section in sections:
            with when((strip >= 0) & (strip < section.strips)):
                run_strip(section, strip * section.strip, tiles * block // blocks, tiles * (block + 1) // blocks)
            strip -= section.strips


def _scratch(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Result]:
    x, depth, dot = _left_operand(isa, kernel, specs)
    return {"left": Result((specs[x].shape[0], _left_pitch(dot, depth)), U8)}


def _layouts(isa: Isa, kernel: Kernel, specs: Specs) -> dict[str, Panels]:
    return {node.inputs[1]: weight_layout(isa, specs[node.inputs[1]]) for node in _products(kernel)}


SKELETON = Skeleton((prepare, multiply), _scratch, _layouts)
