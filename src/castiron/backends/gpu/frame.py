"""A kernel's buffers while its code is traced, and the launches that it is made of."""

import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from castiron.backends.gpu import blocks
from castiron.backends.gpu.instructions import await_earlier, let_next_start
from castiron.backends.gpu.maths import convert, interleave, narrow, pointer_to
from castiron.backends.gpu.source import Body, Index, Value, argument, both, loop, tl, tracing, when
from castiron.backends.gpu.target import Target
from castiron.backends.gpu.tile import Tile
from castiron.backends.signature import Form, Signature
from castiron.formats import BLOCK_FORMATS
from castiron.formats.base import GROUP, Group
from castiron.ir.buffers import Role
from castiron.ir.dims import Extent, Shape, Sizes, fixed, round_up, substitute, symbols
from castiron.ir.dtypes import F32, DType

# Arguments other than buffers, sizes and a launch's own numbers.
SITE, TABLE = "site", "table"

Tasks = Callable[..., Iterator[Value]]  # Loops over a program's share of a phase's tasks. Takes the hints of `loop`.
Phase = tuple[Any, ...]  # A function of `Tasks` that traces code, and its further arguments.


class Code(NamedTuple):
    """One Triton kernel. Its phases are independent of each other, and share its programs."""

    phases: tuple[Phase, ...]
    warps: int = 4
    stages: int = 1  # Of the pipeline that loads ahead of a loop's products.
    resident: int = 0  # If set, only so many programs run on each processor, and each loops over tasks.
    crowd: int = 1  # How many programs the registers of one processor must hold.
    early: bool = False  # The phases call `await_earlier` themselves, after their first loads.
    contracts: bool = False  # The compiler may fuse products into sums, which makes bits depend on their context.


class Launch(NamedTuple):
    code: Code
    tasks: tuple[int, ...]  # Of each phase.
    numbers: tuple[int, ...] = ()  # Each is `number(its index)` within the code.
    table: tuple[tuple[str | int, ...], ...] = ()  # 64-bit words at `argument(TABLE)`. A name is its address.

    @staticmethod
    def of(*phase: Hashable, tasks: int, numbers: tuple[int, ...] = (), **options: Any) -> "Launch":
        return Launch(Code((phase,), **options), (tasks,), numbers)

    def programs(self, target: Target) -> int:
        return min(sum(self.tasks), self.code.resident * target.processors or sum(self.tasks))


class Described(NamedTuple):
    """Stands for an argument that is a tensor descriptor."""

    name: str
    rows: Extent
    columns: Extent
    pitch: Extent
    block: tuple[int, int]


def number(index: int) -> Value:
    return argument(("number", index))


def trace_code(code: Code, target: Target) -> Body:
    with tracing() as body:
        let_next_start(target)
        if not code.early:
            await_earlier(target)
        before: Index = 0
        for index, (function, *options) in enumerate(code.phases):
            count = argument(("tasks", index))
            function(_tasks(code, before, count), *options)
            before += count
    return body


def _tasks(code: Code, before: Index, count: Value) -> Tasks:
    def tasks(**hints: int | str) -> Iterator[Value]:
        program, programs = tl.program_id(0), tl.num_programs(0)
        if code.resident:  # The turns go on from where the last phase left off.
            yield from loop((program + programs - before % programs) % programs, count, programs, **hints)
        elif len(code.phases) == 1:
            yield program
        else:
            with when((program >= before) & (program < before + count)):
                yield program - before

    return tasks


def pitch(form: Form) -> int:
    """The values from one row to the next. Padding holds zeros."""
    return round_up(form.width, form.layout.run) if form.layout else form.width


def regular_lines(form: Form) -> bool:
    """Whether the axis along which a matrix is contiguous has a fixed length. Only then is its alignment known."""
    return isinstance(form.shape[0 if form.column_major else -1], int)


class Frame:
    """`steady` names the buffers that no kernel writes. Scratch is reserved before any code is traced."""

    def __init__(self, target: Target, signature: Signature, bounds: Sizes, steady: Collection[str] = ()) -> None:
        self.target, self.kernel, self.forms = target, signature.kernel, dict(signature.forms)
        self.bounds, self.steady, self.scratch = bounds, steady, dict[str, Role]()
        self.companions: dict[str, str] = {}  # Scratch that lives on with an operand, for the kernels that read that.
        self._strides = {dim for form in self.forms.values() for each in form.strides for dim in symbols(each)}

    def reserve(self, name: str, shape: Shape, dtype: DType = F32, role: Role = Role.SCRATCH) -> str:
        self.forms[name], self.scratch[name] = Form(shape, dtype, None), role
        return name

    def bound(self, extent: Extent) -> int:
        return fixed(substitute(extent, self.bounds))

    def size(self, extent: Extent, wide: bool = False) -> Index:
        """Strides have 64 bits, and other sizes 32 unless they are `wide`."""
        kinds = {dim: "i64" if wide or dim in self._strides else "i32" for dim in symbols(extent)}
        size: Index = substitute(extent, {dim: argument(dim, kind) for dim, kind in kinds.items()})
        return size

    def length(self, name: str, axis: int = 0) -> Index:
        return self.size(self.forms[name].shape[axis])

    def __getitem__(self, name: str) -> Value:
        _, dtype, _, borrowed = self.forms[name]
        return argument(name, pointer_to(dtype) + (f":{borrowed.alignment}" if borrowed else ""))

    def number(self, name: str) -> Value:
        """A buffer of one i64, which may have been passed in place of its address."""
        return tl.load(self[name]) if self.forms[name].shape else argument(name, "i64")

    def can_describe(self, name: str) -> bool:
        form = self.forms[name]
        return form.borrowed.alignment == 16 and regular_lines(form) if form.borrowed else pitch(form) % 8 == 0

    def descriptor(self, name: str, block: tuple[int, int]) -> Callable[[Index, Index], Value]:
        """The copy engine fetches a block from a row and a column on, with zeros beyond the matrix's edges."""
        form, order = self.forms[name], -1 if self.forms[name].column_major else 1
        rows, columns = form.shape[::order]
        key = Described(
            name,
            rows,
            columns,
            form.strides[::order][0] if form.borrowed else pitch(form),
            (block[::order][0], block[::order][1]),
        )
        described = argument(key, f"tensordesc<{pointer_to(form.dtype)[1:]}{list(key.block)}>")
        if form.column_major:
            return lambda row, column: tl.trans(described.load([column, row]))
        return lambda row, column: described.load([row, column])

    def offset(self, name: str, indices: Sequence[Index], unit: int = 1) -> Value:
        """In a borrowed buffer. Strides other than 1 are promised to be multiples of `unit`."""
        strides = [self.size(each) for each in self.forms[name].strides]
        whole = (each if unit == 1 or isinstance(each, int) else each // unit * unit for each in strides)
        total: Value = reduce(operator.add, map(operator.mul, indices[-len(strides) :], whole))
        return total

    def element(self, name: str, indices: Sequence[Index], unit: int = 1) -> Value:
        return self[name] + self.offset(name, indices, unit)

    def addresses(self, name: str, tile: Tile) -> Value:
        if self.forms[name].borrowed:
            return self.element(name, (*tile.outer, tile.rows.indices, tile.columns.indices))
        return self.row(name, tile.rows.indices) + tile.columns.indices

    def row(self, name: str, index: Value) -> Value:
        """The start of a row of a matrix. A vector is every row."""
        form = self.forms[name]
        if len(form.shape) == 1:
            return self[name]
        if form.dtype.block > 1:
            return self[name] + index.to(tl.int64) * form.dtype.nbytes(pitch(form))
        return self[name] + index.to(tl.int64) * (pitch(form) if form.layout else self.length(name, -1))

    def fetch(self, name: str, tile: Tile, dtype: DType = F32, **hints: Any) -> Callable[[], Value]:
        """Issue the loads of a tile, with zeros beyond the matrix. Calling the result converts it to `dtype`."""
        form = self.forms[name]
        if form.dtype in BLOCK_FORMATS:
            return self._fetch_blocks(name, tile, dtype)
        inside = tile.inside(pitch(form)) if len(form.shape) > 1 else tile.columns.inside(form.width)
        stored = masked_load(self.addresses(name, tile), inside, **hints)
        return lambda: convert(self.target, stored, form.dtype, dtype)

    def _fetch_blocks(self, name: str, tile: Tile, dtype: DType) -> Callable[[], Value]:
        unpack = self.fetch_groups(name, tile, *self.field_addresses(name, tile))

        def decode() -> Value:
            values = blocks.decode(self.target, BLOCK_FORMATS[self.forms[name].dtype], unpack())
            return narrow(self.target, tl.reshape(interleave(values), tile.shape), dtype)

        return decode

    def field_addresses(self, name: str, tile: Tile) -> tuple[list[Value], Value | None]:
        """For each field of a block format, [rows, groups]; and their mask."""
        form, groups = self.forms[name], tile.columns.groups(GROUP)
        format, start, width = BLOCK_FORMATS[form.dtype], self.row(name, tile.rows.indices), pitch(form)
        addresses = [
            blocks.field_address(format, start, each, width // form.dtype.block, groups) for each in format.fields
        ]
        return addresses, both(tile.rows.live, groups < width // GROUP if width < tile.columns.reach else None)

    def fetch_groups(
        self, name: str, tile: Tile, addresses: list[Value], inside: Value | None, **hints: Any
    ) -> Callable[[], Group]:
        stored, format = (
            [masked_load(each, inside, **hints) for each in addresses],
            BLOCK_FORMATS[self.forms[name].dtype],
        )
        return lambda: blocks.unpack(self.target, format, tile.columns.groups(GROUP), stored)

    def load(self, name: str, tile: Tile, dtype: DType = F32, **hints: Any) -> Value:
        return self.fetch(name, tile, dtype, **hints)()

    def store(self, name: str, tile: Tile, floats: Value) -> None:
        form = self.forms[name]
        if pitch(form) > form.width and tile.columns.reach > form.width:
            floats = tl.where(tile.columns.indices < form.width, floats, 0.0)
        addresses = tl.broadcast_to(self.addresses(name, tile), tile.shape)
        tl.store(addresses, narrow(self.target, floats, form.dtype), mask=tile.inside(pitch(form)))


def masked_load(addresses: Value, mask: Value | None, **hints: Any) -> Value:
    return tl.load(addresses, mask=mask, other=None if mask is None else 0, **hints)
