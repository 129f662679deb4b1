"""Chooses tiles from a product's sizes. The tables were measured on an H100, so users wait for no tuning."""

from collections.abc import Sequence
from typing import NamedTuple

from castiron.backends.gpu.kernels.matmul.parts import THIN
from castiron.backends.gpu.source import power_of_two
from castiron.backends.gpu.target import Target


class Problem(NamedTuple):
    """A part of a kernel, with its run-time sizes rounded up to powers of two."""

    rows: int
    columns: int
    depth: int  # Of all its loops together.
    lefts: int  # The most operands of each side that one loop reads.
    rights: int
    sums: int
    wide_factors: bool  # They are multiplied in f32.
    blocks: bool  # A right operand is unpacked from a block format.

    @property
    def thin(self) -> bool:
        return min(self.rows, self.columns) <= THIN


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    splits: int = 1  # Of the depth. Each leaves a partial result, and a second launch adds them.

    def tiles(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)


class Choice(NamedTuple):
    tilings: tuple[Tiling, ...]
    warps: int
    stages: int
    resident: int = 0
    crowd: int = 1


class _Shape(NamedTuple):
    rows: int
    columns: int  # Of all its sums together.
    warps: int
    stages: int
    resident: int
    speed: float


WIDE_SHAPES = [
    _Shape(128, 256, 8, 3, 1, 1.0),
    _Shape(128, 128, 4, 3, 2, 0.92),
    _Shape(64, 128, 4, 4, 2, 0.7),
    _Shape(64, 64, 4, 4, 3, 0.5),
]
WIDE_SPLITS = (1, 2, 3, 4, 6, 8)
PERSIST = 1
_DEPTH = 64
_TILE_OVERHEAD = 256  # Starting and ending a tile takes as long as this much more depth.
# In multiplications on one processor: a partial sum's trip through memory, and the launch that adds them.
_PARTIAL_COST, _LAUNCH_COST = 8, 8 << 20

THIN_STAGE_VALUES, THIN_STAGES, THIN_FILL, THIN_SHALLOWEST = 12288, 4, 0.9, 512
VECTOR_BYTES = 32 << 10


def choose(target: Target, problems: Sequence[Problem]) -> Choice:
    if all(each.thin or each.wide_factors for each in problems):
        return _choose_thin(target, problems)

    def cost(shape: _Shape, splits: int) -> float:
        tilings = [_fitted(each, shape, splits) for each in problems]
        units = splits * sum(tiling.tiles(*each[:2]) for tiling, each in zip(tilings, problems, strict=True))
        depth = max(each.depth for each in problems) / splits + _TILE_OVERHEAD
        partials = splits * sum(each.rows * each.columns * each.sums for each in problems)
        adding = (partials * _PARTIAL_COST + _LAUNCH_COST) * (splits > 1)
        return -(-units // target.processors) * shape.rows * shape.columns * depth / shape.speed + adding

    shapes = [
        each for each in WIDE_SHAPES if 2 * _DEPTH * each.stages * (each.rows + each.columns) < target.shared_bytes
    ]
    options = [(shape, splits) for shape in shapes or WIDE_SHAPES[-1:] for splits in WIDE_SPLITS]
    shape, splits = min(options, key=lambda option: cost(*option))
    resident = shape.resident if target.has_copy_engine else 0
    return Choice(tuple(_fitted(each, shape, splits) for each in problems), shape.warps, shape.stages, resident * PERSIST, shape.resident)


def _side(size: int, most: int) -> int:
    return max(min(power_of_two(size), most), 16)


def _fitted(problem: Problem, shape: _Shape, splits: int) -> Tiling:
    columns = _side(problem.columns, shape.columns // power_of_two(problem.sums))
    return Tiling(_side(problem.rows, shape.rows), max(columns, 32 * problem.blocks), _DEPTH, splits)


def _choose_thin(target: Target, problems: Sequence[Problem]) -> Choice:
    """Narrow tiles, and then a split depth, until every processor has a stream of its own to read."""

    def tiling(problem: Problem, widest: int, splits: int) -> Tiling:
        rows, columns = _side(problem.rows, THIN), _side(problem.columns, widest // min(power_of_two(problem.sums), 2))
        fitting = (
            THIN_STAGE_VALUES // (rows * problem.lefts + columns * problem.rights) // (1 + 3 * problem.wide_factors)
        )
        depth = _side(problem.depth, min(power_of_two(fitting + 1) // 2, 256))
        if problem.blocks:
            return Tiling(rows, max(columns, 32), max(depth, 32), splits)
        return Tiling(rows, columns, depth, splits)

    narrowest = 16 if max(each.rows for each in problems) <= 16 else 32
    deepest = max(each.depth for each in problems)
    options = [(widest, 1) for widest in (64, 32, 16) if widest >= narrowest]
    options += [(64, splits) for splits in (2, 4, 8, 16) if deepest // splits >= THIN_SHALLOWEST]
    chosen = [tuple(tiling(each, *option) for each in problems) for option in options]

    def fill(tilings: tuple[Tiling, ...]) -> float:
        programs = sum(tiling.splits * tiling.tiles(*each[:2]) for tiling, each in zip(tilings, problems, strict=True))
        return min(programs / target.processors, THIN_FILL) * (0.9 if tilings[0].splits > 1 else 1)

    return Choice(max(chosen, key=fill), 4, THIN_STAGES)


def choose_for_vector(target: Target, problems: Sequence[Problem], row_bytes: Sequence[int]) -> Choice:
    """A program holds whole rows of the weights in its registers."""
    columns = sum(each.columns for each in problems)
    tilings = []
    for size in row_bytes:
        most = min(VECTOR_BYTES // size, columns // (2 * target.processors))
        tilings.append(Tiling(1, min(max(power_of_two(most + 1) // 2, 2), 64), 0))
    held = max(tiling.columns * size for tiling, size in zip(tilings, row_bytes, strict=True))
    if any(each.blocks for each in problems):  # A thread takes one block of every row.
        return Choice(tuple(tilings), min(max(power_of_two(max(each.depth for each in problems)) // 1024, 1), 16), 1)
    return Choice(tuple(tilings), min(max(power_of_two(held // (8 << 10)), 4), 16), 1)
