"""Chooses tiles from a product's sizes. The constants were measured on an H100, so users wait for no tuning."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from castiron.backends.gpu.kernels.matmul.parts import THIN
from castiron.backends.gpu.source import ceil_div, power_of_two
from castiron.backends.gpu.target import Target


class Problem(NamedTuple):
    """A part of a kernel, with its run-time size rounded up to a power of two."""

    rows: int
    columns: int
    depth: int  # Of all its loops together.
    lefts: int  # The most operands of each side that one loop reads.
    rights: int
    sums: int
    exact: bool  # Some factors are multiplied in f32.
    blocks: bool  # A right operand is unpacked from a block format.


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    splits: int = 1  # Of the depth. Each leaves a partial result, and a second launch adds them.

    @property
    def turn(self) -> tuple[int, int]:
        """Sorts the longest tasks first."""
        return self.splits, -self.columns

    def tasks(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns) * self.splits


class Choice(NamedTuple):
    """A tiling for each part, and the fields of `Code` that go with them."""

    tilings: tuple[Tiling, ...]
    warps: int
    stages: int = 1
    resident: int = 0


def choose(target: Target, problems: Sequence[Problem]) -> Choice:
    thin = all(min(each.rows, each.columns) <= THIN or each.exact for each in problems)
    return _choose_thin(target, problems) if thin else _choose_wide(target, problems)


def _side(size: int, most: int) -> int:
    return max(min(power_of_two(size), most), 16)


def _power_within(limit: int) -> int:
    return power_of_two(limit + 1) // 2


def _tasks(tilings: Sequence[Tiling], problems: Sequence[Problem]) -> list[int]:
    return [tiling.tasks(each.rows, each.columns) for tiling, each in zip(tilings, problems, strict=True)]


class _Shape(NamedTuple):
    rows: int
    columns: int  # Of all its sums together.
    warps: int
    stages: int
    resident: int
    speed: float

    def fitted(self, problem: Problem) -> Tiling:
        columns = _side(problem.columns, self.columns // power_of_two(problem.sums))
        return Tiling(_side(problem.rows, self.rows), max(columns, 32 * problem.blocks), _WIDE_DEPTH)


_SHAPES = (
    _Shape(128, 256, warps=8, stages=4, resident=1, speed=1.0),
    _Shape(128, 128, warps=8, stages=5, resident=1, speed=0.8),
    _Shape(64, 128, warps=4, stages=6, resident=1, speed=0.55),
    _Shape(64, 64, warps=4, stages=6, resident=2, speed=0.35),
)
_LONG = (
    90 << 20
)  # Multiplications on one processor, from which resident programs and the copy engine repay their start.
_WIDE_DEPTH, _WIDE_SPLITS = 64, (2, 3, 4, 6, 8, 16, 32)
_TILE_OVERHEAD = 256  # Starting and ending a tile takes as long as this much more depth.
# In multiplications on one processor: a partial sum's trip through memory, and the launch that adds them.
_PARTIAL_COST, _LAUNCH_COST = 3, 4 << 20


def _choose_wide(target: Target, problems: Sequence[Problem]) -> Choice:
    """Arithmetic is the limit, so the aim is large tiles and no idle processor."""
    three_stages = 3 * 2 * _WIDE_DEPTH  # Bytes for each row and column of a tile.
    shapes = [each for each in _SHAPES if three_stages * (each.rows + each.columns) < target.shared_bytes]
    options = ((shape, tilings) for shape in shapes for tilings in _ways_to_cut(target, problems, shape))
    shape, tilings = min(options, key=lambda option: _cost(target, problems, *option))
    long = _cost(target, problems, shape, tilings) > _LONG
    return Choice(tilings, shape.warps, shape.stages, shape.resident * (target.has_copy_engine and long))


def _ways_to_cut(target: Target, problems: Sequence[Problem], shape: _Shape) -> Iterator[tuple[Tiling, ...]]:
    """Parts that fill whole rounds of the processors may stay whole, while smaller pieces even out the last round."""
    whole = tuple(map(shape.fitted, problems))
    counts, filling = _tasks(whole, problems), set[int]()
    room = sum(counts) - sum(counts) % target.processors
    for index in sorted(range(len(counts)), key=lambda index: -counts[index]):
        if counts[index] <= room:
            filling.add(index)
            room -= counts[index]
    yield whole
    halved = (each._replace(columns=max(each.columns // 2, 32)) for each in whole)
    yield tuple(whole[index] if index in filling else each for index, each in enumerate(halved))
    for splits, spared in product(_WIDE_SPLITS, (filling, ())):
        yield tuple(each if index in spared else each._replace(splits=splits) for index, each in enumerate(whole))


def _cost(target: Target, problems: Sequence[Problem], shape: _Shape, tilings: tuple[Tiling, ...]) -> float:
    """The time of the busiest processor, when they take the tasks in turns."""
    busiest, taken, partials = 0.0, 0, 0
    for tiling, each in sorted(zip(tilings, problems, strict=True), key=lambda pair: pair[0].turn):
        before, taken = taken, taken + tiling.tasks(each.rows, each.columns)
        rounds = ceil_div(taken, target.processors) - ceil_div(before, target.processors)
        area = 0.8 * tiling.rows * tiling.columns * each.sums + 0.2 * shape.rows * shape.columns  # Halves cost more.
        busiest += rounds * area * (each.depth / tiling.splits + _TILE_OVERHEAD)
        partials += tiling.splits * each.rows * each.columns * each.sums * (tiling.splits > 1)
    return busiest / shape.speed + partials * _PARTIAL_COST + _LAUNCH_COST * (partials > 0)


_STAGE_VALUES, _THIN_STAGES, _DEEPEST_STEP, _SHALLOWEST_SPLIT = 12288, 4, 256, 512
_BUSY_ENOUGH, _SPLIT_SPEED, _VERY_DEEP = 0.9, 0.9, 16384


def _choose_thin(target: Target, problems: Sequence[Problem]) -> Choice:
    """Memory is the limit: narrower tiles, and then a split depth, until every processor has a stream to read."""

    def tiling(problem: Problem, widest: int, splits: int) -> Tiling:
        rows, copies = _side(problem.rows, THIN), 4 if problem.exact else 1
        if problem.blocks:  # Each thread unpacks a few neighbouring blocks, so that even their scales load ahead.
            return Tiling(rows, THIN, _side(max(problem.depth, 64), _DEEPEST_STEP // copies), splits)
        columns = _side(problem.columns, widest // min(power_of_two(problem.sums), 2))
        fitting = _STAGE_VALUES // (copies * (rows * problem.lefts + columns * problem.rights))
        return Tiling(rows, columns, _side(problem.depth, min(_power_within(fitting), _DEEPEST_STEP)), splits)

    def speed(tilings: tuple[Tiling, ...]) -> float:
        busy = min(sum(_tasks(tilings, problems)) / target.processors, _BUSY_ENOUGH)
        return busy * (_SPLIT_SPEED if tilings[0].splits > 1 else 1)

    widths = (64, 32, 16) if max(each.rows for each in problems) <= 16 else (64, 32)
    deepest = max(each.depth for each in problems)
    options = [(widest, 1) for widest in widths]
    options += [(THIN, splits) for splits in (2, 4, 8, 16) if deepest // splits >= _SHALLOWEST_SPLIT]
    options += [(THIN, splits) for splits in (32, 64, 128) if deepest >= _VERY_DEEP]
    return Choice(
        max((tuple(tiling(each, *option) for each in problems) for option in options), key=speed), 4, _THIN_STAGES
    )


_HELD_BYTES, _WARP_BYTES = 18 << 10, 8 << 10
_ROUND_BYTES, _WARPS_AT_ONCE, _MOST_ROUNDS = 10 << 10, 16, 8


class VectorChoice(NamedTuple):
    sizes: list[int]  # For each part, the columns that a program takes in one round.
    rounds: int
    warps: int
    crowd: int = 1


def choose_for_vector(target: Target, problems: Sequence[Problem], row_bytes: Sequence[int]) -> VectorChoice:
    """A program holds whole rows of the weights in its registers."""
    share = sum(each.columns for each in problems) // (2 * target.processors)

    def sizes(most_bytes: int) -> list[int]:
        return [min(max(_power_within(min(most_bytes // size, share)), 2), 64) for size in row_bytes]

    if not any(each.blocks for each in problems):
        warps = power_of_two(max(map(int.__mul__, sizes(_HELD_BYTES), row_bytes)) // _WARP_BYTES)
        return VectorChoice(sizes(_HELD_BYTES), 1, min(max(warps, 4), 16))
    # A thread takes one group of every row. Quantising the vector is costly, so few programs take many rounds.
    warps = min(max(power_of_two(max(each.depth for each in problems)) // (32 * 32), 1), 16)
    held = sizes(_ROUND_BYTES)
    batches = sum(ceil_div(each.columns, size) for each, size in zip(problems, held, strict=True))
    crowd = max(_WARPS_AT_ONCE // warps, 1)
    at_once = target.processors * crowd
    waves = ceil_div(batches, at_once * _MOST_ROUNDS)
    return VectorChoice(held, ceil_div(batches, at_once * waves), warps, crowd)
