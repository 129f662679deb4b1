"""Chooses tiles from a product's sizes. The tables were measured on an H100, so users wait for no tuning."""

from collections.abc import Iterator, Sequence
from itertools import product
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

    @property
    def order(self) -> tuple[int, int]:
        return self.splits, -self.columns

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
    _Shape(128, 256, 8, 4, 1, 1.0),
    _Shape(128, 128, 8, 5, 1, 0.8),
    _Shape(64, 128, 4, 6, 1, 0.55),
    _Shape(64, 64, 4, 6, 2, 0.35),
]
WIDE_SPLITS = (2, 3, 4, 6, 8)
_DEPTH = 64
_TILE_OVERHEAD = 256  # Starting and ending a tile takes as long as this much more depth.
# In multiplications on one processor: a partial sum's trip through memory, and the launch that adds them.
_PARTIAL_COST, _LAUNCH_COST = 5, 8 << 20

THIN_STAGE_VALUES, THIN_STAGES, THIN_FILL, THIN_SHALLOWEST = 12288, 4, 0.9, 512
VECTOR_BYTES, BLOCK_COLUMNS, BLOCK_DEPTH = 18 << 10, 64, 256


def choose(target: Target, problems: Sequence[Problem]) -> Choice:
    if all(each.thin or each.wide_factors for each in problems):
        return _choose_thin(target, problems)

    def options(shape: _Shape) -> Iterator[tuple[Tiling, ...]]:
        """Parts that fill whole rounds of the processors may stay as they are, while smaller pieces even out the last."""
        whole = [_fitted(each, shape, 1) for each in problems]
        yield tuple(whole)
        order = sorted(range(len(whole)), key=lambda index: -whole[index].tiles(*problems[index][:2]))
        kept, room = set[int](), sum(each.tiles(*problem[:2]) for each, problem in zip(whole, problems, strict=True))
        room -= room % target.processors
        for index in order:
            if (tiles := whole[index].tiles(*problems[index][:2])) <= room:
                kept.add(index)
                room -= tiles
        halved = [each._replace(columns=max(each.columns // 2, 32)) for each in whole]
        yield tuple((whole if index in kept else halved)[index] for index in range(len(whole)))
        for splits, spared in product(WIDE_SPLITS, (kept, ())):
            yield tuple(each if index in spared else each._replace(splits=splits) for index, each in enumerate(whole))

    def cost(shape: _Shape, tilings: tuple[Tiling, ...]) -> float:
        """Of the busiest processor, when they take the tiles in turns, the largest first."""
        pairs = sorted(zip(tilings, problems, strict=True), key=lambda pair: pair[0].order)
        busiest = taken = 0.0
        for tiling, each in pairs:
            turns = -(-taken // target.processors)
            taken += tiling.splits * tiling.tiles(*each[:2])
            area = (tiling.rows * tiling.columns * each.sums + shape.rows * shape.columns / 4) / 1.25
            busiest += (-(-taken // target.processors) - turns) * area * (each.depth / tiling.splits + _TILE_OVERHEAD)
        partials = sum(
            tiling.splits * each.rows * each.columns * each.sums for tiling, each in pairs if tiling.splits > 1
        )
        return busiest / shape.speed + partials * _PARTIAL_COST + _LAUNCH_COST * (partials > 0)

    shapes = [each for each in WIDE_SHAPES if 6 * _DEPTH * (each.rows + each.columns) < target.shared_bytes]
    shape, tilings = min(
        ((shape, each) for shape in shapes or WIDE_SHAPES[-1:] for each in options(shape)),
        key=lambda option: cost(*option),
    )
    return Choice(tilings, shape.warps, shape.stages, shape.resident * target.has_copy_engine, shape.resident)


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
        if problem.blocks:  # Each thread unpacks a few neighbouring blocks, so that even their scales load ahead.
            depth = min(power_of_two(max(problem.depth, 64)), BLOCK_DEPTH // (1 + 3 * problem.wide_factors))
            return Tiling(rows, BLOCK_COLUMNS, depth, splits)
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
