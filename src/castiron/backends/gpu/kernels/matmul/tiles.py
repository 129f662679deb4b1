"""The loops of a part's products, on the tensor cores."""

import functools
from collections.abc import Iterator, Mapping

from castiron.backends.gpu.frame import Frame, Tasks
from castiron.backends.gpu.kernels.matmul.parts import THIN, Operand, Part, Product
from castiron.backends.gpu.kernels.matmul.tilings import Tiling
from castiron.backends.gpu.kernels.row_program import RowProgram, turned_head
from castiron.backends.gpu.kernels.rows import ColumnSums
from castiron.backends.gpu.maths import dot
from castiron.backends.gpu.source import Index, Value, Variable, ceil_div, loop, power_of_two, split, tl
from castiron.backends.gpu.tile import Columns, Rows, Tile, holds_heads
from castiron.ir.dims import fixed
from castiron.ir.dtypes import F32, DType
from castiron.primitives import AddRows

_BAND = 16  # Tiles down. Programs that run together cover a patch of the result, and so share their operands.
_SLICE_BYTES = 128  # Of a row of the epilogue's own operands. It takes so few at once that they fit in the registers.
_SCATTERED = 32  # Or so many columns, where a tile cannot hold whole heads.


class _Factor:
    """Gives an operand's blocks as [rows or columns of the result, depth]."""

    def __init__(self, frame: Frame, operand: Operand, dtype: DType, size: int, depth: int, copied: bool) -> None:
        self._frame, self._operand, self.dtype, self._size, self._depth = frame, operand, dtype, size, depth
        self._form, self._descriptor = frame.forms[operand.name], None
        if copied and self._form.dtype == dtype != F32 and frame.can_describe(operand.name):
            self._descriptor = frame.descriptor(operand.name, (depth, size) if operand.transposed else (size, depth))

    def block(self, first: Index, start: Index, head_dim: int) -> Value:
        frame, (name, transposed), form = self._frame, self._operand, self._form
        if self._descriptor is not None:
            found = self._descriptor(*((start, first) if transposed else (first, start)))
        elif transposed:
            columns = Columns.span(first, self._size, form.width, head_dim, run=_SCATTERED)
            found = frame.load(name, Tile(Rows.span(start, self._depth, frame.length(name)), columns), self.dtype)
        else:
            if holds_heads(self._size, head_dim):
                rows = Rows.span(first, self._size, frame.length(name))
            else:
                rows = Columns.span(first, self._size, fixed(form.shape[0]), head_dim, run=_SCATTERED).as_rows(
                    fixed(form.shape[0])
                )
            found = frame.load(name, Tile(rows, Columns.span(start, self._depth, form.width)), self.dtype)
        return tl.trans(found) if transposed else found


class TileLoop:
    """`staged` names the copies that stand in for some operands. With `copied`, the copy engine fetches wide tiles."""

    def __init__(self, frame: Frame, part: Part, tiling: Tiling, staged: Mapping[str, str], copied: bool) -> None:
        self._frame, self._part, self._tiling, self._staged, self._copied = frame, part, tiling, staged, copied
        self._head, self._rows = turned_head(part.epilogue), frame.size(part.rows)
        self._across = ceil_div(part.covered, tiling.columns)
        self._factor = functools.cache(functools.partial(_Factor, frame))  # Products that share one share its loads.
        self._factors = {each: self._factors_of(each) for each in part.products}

    def _step(self, product: Product) -> int:
        """A shallow product is one step."""
        least = 32 if self._frame.forms[product.right.name].dtype.block > 1 else 16
        known = isinstance(product.depth, int)
        return min(max(power_of_two(fixed(product.depth)), least), self._tiling.depth) if known else self._tiling.depth

    def _is_loop(self, product: Product) -> bool:
        return not isinstance(product.depth, int) or product.depth > self._tiling.depth or self._tiling.splits > 1

    def _factors_of(self, product: Product) -> tuple[_Factor, _Factor]:
        frame, tiling, step = self._frame, self._tiling, self._step(product)
        wide = min(tiling.rows, tiling.columns) >= THIN and max(tiling.rows, tiling.columns) > THIN
        copied = self._copied and wide and self._is_loop(product)
        left, right = (each._replace(name=self._staged.get(each.name, each.name)) for each in product[:2])
        dtype = frame.forms[right.name].dtype if right != product.right else product.dtype
        unscattered = holds_heads(tiling.columns, self._head)
        return self._factor(left, dtype, tiling.rows, step, copied), self._factor(
            right, dtype, tiling.columns, step, copied and unscattered
        )

    def trace(self, tasks: Tasks, column_sums: ColumnSums, partials: Mapping[str, str]) -> None:
        frame, part, tiling = self._frame, self._part, self._tiling
        down, across = ceil_div(self._rows, tiling.rows), self._across
        # The next tile's first loads can start before this one's epilogue. With more products, that stalls them all.
        for task in tasks(flatten=len(part.products) == tiling.splits == 1):
            piece, index = (task // (down * across), task % (down * across)) if tiling.splits > 1 else (0, task)
            band, within = index // (_BAND * across) * _BAND, index % (_BAND * across)
            height = tl.minimum(down - band, _BAND)
            row, first = band + within % height, within // height * tiling.columns
            rows = Rows.span(row * tiling.rows, tiling.rows, self._rows)
            slices = self._slices(first, self._multiply(row * tiling.rows, first, piece))
            if tiling.splits == 1:
                self._finish(row, rows, slices, column_sums)
                continue
            below = rows._replace(indices=rows.indices + piece * self._rows)
            for columns, values in slices:
                for name, value in values.items():
                    frame.store(partials[name], Tile(below, columns), value)

    def _finish(
        self, row: Value, rows: Rows, slices: list[tuple[Columns, dict[str, Value]]], column_sums: ColumnSums
    ) -> None:
        programs = [RowProgram(self._frame, self._part.epilogue, Tile(rows, columns)) for columns, _ in slices]
        for index, (columns, values) in enumerate(slices):
            for program in programs[index : index + 2]:  # The next slice's operands arrive meanwhile.
                program.load_inputs(only_steady=False)
            programs[index].give(self._part.results(values))
            programs[index].store()
            for node in column_sums.nodes:
                column_sums.put(node, row, columns, programs[index].terms(node))

    def _multiply(self, top: Value, first: Value, piece: Index) -> dict[str, Value]:
        frame, tiling = self._frame, self._tiling
        sums = {name: Variable(tl.zeros([tiling.rows, tiling.columns], tl.float32)) for name in self._part.sums}

        for products in sorted(self._part.loops, key=lambda products: not self._is_loop(products[0])):
            lefts, rights = (dict.fromkeys(self._factors[each][side] for each in products) for side in (0, 1))
            for start in self._steps(products[0], piece):
                blocks = {each: each.block(top, start, 0) for each in lefts}
                others = {each: tl.trans(each.block(first, start, self._head)) for each in rights}
                for each in products:
                    (left, right), total = self._factors[each], sums[each.sum]
                    total.value = dot(frame.target, right.dtype, blocks[left], others[right], total.value)
        return {name: each.value for name, each in sums.items()}

    def _steps(self, product: Product, piece: Index) -> Iterator[Index]:
        depth, step, splits = self._frame.size(product.depth), self._step(product), self._tiling.splits
        if not self._is_loop(product):
            yield 0
        elif splits == 1:
            yield from (each * step for each in loop(0, ceil_div(depth, step)))
        else:
            share = ceil_div(steps := ceil_div(depth, step), splits)
            yield from (each * step for each in loop(piece * share, tl.minimum((piece + 1) * share, steps)))

    def _slices(self, first: Value, sums: dict[str, Value]) -> list[tuple[Columns, dict[str, Value]]]:
        rows, size = self._tiling[:2]
        pieces, shape = [sums], (self._part.rows, self._part.columns)
        read = {name for node in self._part.epilogue for name in node.inputs}.intersection(self._frame.kernel.reads)
        weight = sum(form.dtype.item.itemsize for name in read if (form := self._frame.forms[name]).shape == shape)
        mixed = any(isinstance(node.op, AddRows) for node in self._part.epilogue)  # Their partial sums are f32.
        whole_heads = holds_heads(size, self._head)
        while size > (max(_SLICE_BYTES // min(max(weight, 2), 4), self._head) if whole_heads else _SCATTERED):
            size //= 2
            halves = [
                {name: split(tl.permute(tl.reshape(each, [rows, 2, size]), [0, 2, 1])) for name, each in piece.items()}
                for piece in pieces
            ]
            pieces = [{name: pair[side] for name, pair in piece.items()} for piece in halves for side in (0, 1)]
        spans = (
            Columns.span(first + index * size, size, self._part.columns, self._head, mixed)
            for index in range(len(pieces))
        )
        reach = self._across * self._tiling.columns
        return [(each._replace(reach=max(each.reach, reach)), piece) for each, piece in zip(spans, pieces, strict=True)]
