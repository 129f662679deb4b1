"""How a block format lies in a row: each field of all its groups together, and then each shared one."""

import math
from collections.abc import Sequence

import numpy as np

from castiron.backends.gpu.instructions import RAISE, pick_bytes, raised_bytes
from castiron.backends.gpu.maths import TRITON, evaluate
from castiron.backends.gpu.source import Index, Value, tl
from castiron.backends.gpu.target import Target
from castiron.formats.base import BYTE, HALF, SHORT, WORD, BlockFormat, Field, Group
from castiron.ir.dtypes import DType

ELEMENTS = {HALF: tl.float16, WORD: tl.uint32, SHORT: tl.uint16, BYTE: tl.uint8}


def row_multiple(dtype: DType) -> int:
    """In values. It keeps every row's words aligned."""
    return dtype.block * 4 // math.gcd(dtype.item.itemsize, 4)


def field_address(format: BlockFormat, start: Value, field: Field, blocks: Index, group: Value) -> Value:
    """In a row of `blocks` blocks that starts at the byte `start`. Groups count along the row."""
    before = format.group_bytes * format.groups + field.offset if field.shared else field.offset * format.groups
    first = (start + before * blocks).to(tl.pointer_type(ELEMENTS[field.kind]))
    return first + (group // format.groups if field.shared else group)


def widened(field: Field, stored: Value) -> Value:
    return stored if field.kind == WORD else stored.to(tl.float32 if field.kind == HALF else tl.uint32)


def unpack(target: Target, format: BlockFormat, groups: Value, stored: Sequence[Value]) -> Group:
    def look_up(word: Value, table: bytes) -> Value:
        parts, zeros = np.frombuffer(table, "<u4").tolist(), word & 0
        picks = pick_bytes(target, word | word >> 4, zeros, zeros | 0x4420)  # The four indices, as nibbles.
        halves = [pick_bytes(target, zeros | parts[i], zeros | parts[i + 1], picks & 0x7777) for i in (0, 2)]
        return pick_bytes(target, halves[0], halves[1], picks >> 1 & 0x4444 | 0x3210)

    operands = (groups % format.groups).to(tl.uint32), *map(widened, format.fields, stored)
    return format.group(evaluate(format.unpacker, *operands, operations={**TRITON, "look_up": look_up}))


def decode(target: Target, format: BlockFormat, group: Group) -> list[Value]:
    raised = [(group.scale_of(i), each) for i, word in enumerate(group.words) for each in raised_bytes(target, word)]
    if group.biases:
        return [tl.fma(each - (RAISE + format.zero), scale, *group.biases) for scale, each in raised]
    if format.shared:
        return [(each - (RAISE + format.zero)) * scale for scale, each in raised]
    return [tl.fma(each, scale, scale * -(RAISE + format.zero)) for scale, each in raised]  # Exact, for an f16 scale.
