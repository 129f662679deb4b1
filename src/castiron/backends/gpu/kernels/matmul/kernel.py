"""Picks the launches of a kernel of products: a prologue, the products, and the sum of any partial results."""

from collections.abc import Iterator
from functools import partial

from castiron.backends import UNBOUNDED
from castiron.backends.gpu.frame import Code, Frame, Launch, Tasks, number, regular_lines
from castiron.backends.gpu.kernels.matmul.parts import THIN, Part, take_apart
from castiron.backends.gpu.kernels.matmul.tiles import TileLoop
from castiron.backends.gpu.kernels.matmul.tilings import Problem, Tiling, choose, choose_for_vector
from castiron.backends.gpu.kernels.matmul.vector import trace_vector
from castiron.backends.gpu.kernels.rows import ColumnSums, RowPass, row_launches
from castiron.backends.gpu.kernels.skeleton import OPEN_GRADES, Skeleton, size_of
from castiron.backends.gpu.source import Term, Variable, ceil_div, loop, power_of_two, tl
from castiron.backends.gpu.tile import Tile
from castiron.ir.dims import Dim, Extent, Sizes, fixed
from castiron.ir.dtypes import BF16, F32, DType
from castiron.ir.graph import Node
from castiron.primitives import AddRows, Pack

_LOWEST_GRADE, _LONGEST_VECTOR = 16, 32768


class MatmulKernel(Skeleton):
    """Its run-time size is rounded up to a grade, and each grade has one choice of tiles."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self._prologue, self._parts = take_apart(frame)
        self._products = [product for part in self._parts for product in part.products]
        extents = [part.rows for part in self._parts] + [each.depth for each in self._products]
        self._dims = {extent for extent in extents if isinstance(extent, Dim)}
        most = max([_LOWEST_GRADE, *map(frame.bound, self._dims)])
        powers = (_LOWEST_GRADE << power for power in range((power_of_two(most) // _LOWEST_GRADE).bit_length()))
        self._grades = grades = OPEN_GRADES if most == UNBOUNDED else tuple(powers)

        self._passes: dict[str, RowPass] = {}
        self._staged = {grade: self._stage(grade) for grade in grades}
        self._choices = {grade: choose(frame.target, self._problems(grade)) for grade in grades}
        self._vector = None if most == UNBOUNDED else self._vector_launch()
        self._partials, self._finishes = dict[str, str](), dict[Part, RowPass]()
        for index, part in enumerate(self._parts):
            splits = {grade: choice.tilings[index].splits for grade, choice in self._choices.items()}
            rows: Extent = max(count * self._rounded(part.rows, grade) * (count > 1) for grade, count in splits.items())
            if frame.bound(part.rows) == UNBOUNDED and splits[grades[-1]] > 1:
                rows += part.rows * splits[grades[-1]]
            if rows:
                self._partials |= {name: frame.reserve(f"pieces_{name}", (rows, part.columns)) for name in part.sums}
                shape = part.rows, part.covered
                self._finishes[part] = RowPass(frame, part.epilogue, shape, partial(self._add_pieces, part))
        self._sums = {part: ColumnSums(frame, part.epilogue, ceil_div(part.rows, THIN)) for part in self._parts}

    def _grade(self, sizes: Sizes) -> int:
        size = max((sizes[dim] for dim in self._dims), default=0)
        return next((grade for grade in self._grades if size <= grade), self._grades[-1])

    def _rounded(self, extent: Dim | int, grade: int) -> int:
        return extent if isinstance(extent, int) else min(grade, self.frame.bound(extent))

    def _stage(self, grade: int) -> dict[str, str]:
        """Operands that a launch of their own makes first, as the products would make them many times over."""
        frame, staged = self.frame, dict[str, str]()

        def stage(name: str, dtype: DType, nodes: list[Node]) -> None:
            staged[name] = copy = f"staged_{name}_{dtype}"
            if copy not in self._passes:
                shape = frame.forms[name].shape
                frame.reserve(copy, shape, dtype)
                self._passes[copy] = RowPass(frame, [*nodes, Node(Pack(dtype, False), (name,), (copy,))], shape)

        for part in self._parts:
            many = self._rounded(part.rows, grade) > THIN
            for left, right, *_, dtype in part.products:
                if many and frame.forms[right.name].dtype.block > 1:
                    stage(right.name, dtype := BF16, [])
                if self._prologue and left.name in self._prologue[-1].outputs:
                    stage(left.name, dtype, self._prologue)
                elif many and part.columns > THIN and dtype not in (F32, frame.forms[left.name].dtype):
                    stage(left.name, dtype, [])
                for name in (left.name, right.name):
                    if part.columns > THIN and not regular_lines(frame.forms[name]):
                        stage(name, dtype, [])
        return staged

    def _problems(self, grade: int) -> list[Problem]:
        staged = self._staged.get(grade, {})

        def problem(part: Part) -> Problem:
            depth = sum(self._rounded(products[0].depth, grade) for products in part.loops)
            lefts, rights = (max(len({each[side] for each in loop}) for loop in part.loops) for side in (0, 1))
            direct = [each for each in part.products if each.right.name not in staged]
            blocks = any(self.frame.forms[each.right.name].dtype.block > 1 for each in direct)
            exact = any(each.dtype == F32 for each in direct)
            return Problem(
                self._rounded(part.rows, grade), part.columns, depth, lefts, rights, len(part.sums), exact, blocks
            )

        return list(map(problem, self._parts))

    def _vector_launch(self) -> Launch | None:
        plain = not any(each.left.transposed or each.right.transposed for each in self._products)
        summing = any(isinstance(node.op, AddRows) for part in self._parts for node in part.epilogue)
        if not plain or summing or max(fixed(each.depth) for each in self._products) > _LONGEST_VECTOR:
            return None
        rights = [[self.frame.forms[each.right.name] for each in part.products] for part in self._parts]
        row_bytes = [sum(form.dtype.nbytes(power_of_two(form.width)) for form in forms) for forms in rights]
        sizes, rounds, warps, crowd = choose_for_vector(self.frame.target, self._problems(1), row_bytes)
        chosen = list(zip(self._parts, sizes, strict=True))
        phases = tuple((trace_vector, self.frame, tuple(self._prologue), *each, rounds) for each in chosen)
        tasks = tuple(ceil_div(part.covered, size * rounds) for part, size in chosen)
        return Launch(Code(phases, warps, crowd=crowd, early=True, contracts=True), tasks)

    def launches(self, sizes: Sizes) -> Iterator[Launch]:
        rows = [size_of(part.rows, sizes) for part in self._parts]
        if self._vector and set(rows) == {1}:
            yield self._vector
        elif any(rows):
            yield from self._tiled(sizes, self._grade(sizes))

    def _tiled(self, sizes: Sizes, grade: int) -> Iterator[Launch]:
        choice, staged = self._choices[grade], self._staged[grade]
        yield from row_launches([self._passes[copy] for copy in staged.values()], sizes)
        chosen = sorted(zip(self._parts, choice.tilings, strict=True), key=lambda pair: pair[1].turn)
        phases = tuple(
            (self._trace, part, tiling, tuple(staged.items()), choice.resident > 0) for part, tiling in chosen
        )
        tasks = tuple(tiling.tasks(size_of(part.rows, sizes), part.covered) for part, tiling in chosen)
        yield Launch(Code(phases, choice.warps, choice.stages, choice.resident, choice.resident or 1), tasks)
        pieces = [self._finishes[part] for part, tiling in chosen if tiling.splits > 1]
        yield from row_launches(pieces, sizes, numbers=(max(each.splits for each in choice.tilings),))
        for part, tiling in chosen:
            if tiling.splits == 1:
                yield from self._sums[part].launches(ceil_div(size_of(part.rows, sizes), tiling.rows))

    def _trace(
        self, tasks: Tasks, part: Part, tiling: Tiling, staged: tuple[tuple[str, str], ...], copied: bool
    ) -> None:
        TileLoop(self.frame, part, tiling, dict(staged), copied).trace(tasks, self._sums[part], self._partials)

    def _add_pieces(self, part: Part, tile: Tile) -> dict[str, Term]:
        sums = {name: Variable(tl.zeros(tile.shape, tl.float32)) for name in part.sums}
        for piece in loop(0, number(0), loop_unroll_factor=4):
            rows = tile.rows._replace(indices=tile.rows.indices + piece * self.frame.size(part.rows))
            for name, total in sums.items():
                total.value += self.frame.load(self._partials[name], tile._replace(rows=rows))
        return part.results({name: total.value for name, total in sums.items()})
