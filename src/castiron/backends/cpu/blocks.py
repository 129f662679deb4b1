"""How a block format lies in a panel."""

from collections.abc import Sequence
from dataclasses import dataclass

from castiron.backends.cpu.isa import GENERIC, Isa
from castiron.backends.cpu.llvm import I8, I16, I32, I64, Index, Pointer, Value
from castiron.backends.cpu.vector_math import evaluate
from castiron.formats.base import HALF, BlockFormat, Field, Group
from castiron.ir.formula import Formula

_ELEMENTS = {1: I8, 2: I16, 4: I32}


def _widen(isa: Isa, field: Field, stored: Value) -> Value:
    return isa.widen_f16(stored) if field.kind == HALF else stored.to(I32, signed=False)


def stored_items(isa: Isa, block: BlockFormat, start: Pointer, pitch: Index, live: Value) -> list[Value]:
    """Those of a vector of a file's blocks, which lie `pitch` bytes apart."""
    places = ((item, (start + item.offset).cast(_ELEMENTS[item.kind.itemsize])) for item in block.items)
    return [_widen(isa, item, place.gather_bytes(pitch, isa.lanes, live)) for item, place in places]


@dataclass(frozen=True)
class BlockPanel:
    """One block of each of a panel's `rows` rows: the shared fields and then each group's, one field at a time."""

    isa: Isa
    block: BlockFormat
    start: Pointer
    rows: int

    def _at(self, field: Field, group: Index, row: Index) -> Pointer:
        block = self.block
        before = 0 if field.shared else block.dtype.item.itemsize + (I64(group) - block.groups) * block.group_bytes
        return (self.start + (before + field.offset) * self.rows).cast(_ELEMENTS[field.kind.itemsize]) + row

    def store(self, row: Index, items: Sequence[Value]) -> None:
        for (field, group), value in zip(self.block.arranged, evaluate(self.block.arranger, *items), strict=True):
            place = self._at(field, group, row)
            place.store(self.isa.round_to_f16(value) if field.kind == HALF else value.to(place.element))

    def _evaluate(self, formula: Formula, group: Index, row: Index, lanes: int) -> list[Value]:
        fields = (_widen(self.isa, field, self._at(field, group, row).load(lanes)) for field in self.block.fields)
        return evaluate(formula, I64(group).to(I32), *fields, isa=self.isa if lanes == self.isa.lanes else GENERIC)

    def unpack(self, group: Index, row: int) -> Group:
        return self.block.group(self._evaluate(self.block.unpacker, group, row, self.isa.lanes))

    def decode(self, group: Index, row: Index, lanes: int) -> list[Value]:
        return self._evaluate(self.block.decoder, group, row, lanes)
