"""Turns rows of a checkpoint's matrix into a weight's type and layout."""

from castiron.backends.gpu.blocks import ELEMENTS, field_address
from castiron.backends.gpu.frame import Launch, Tasks, masked_load, number
from castiron.backends.gpu.maths import convert, evaluate, pointer_to, widen
from castiron.backends.gpu.source import Value, argument, ceil_div, tl
from castiron.backends.gpu.target import Target
from castiron.formats import BLOCK_FORMATS
from castiron.formats.base import HALF, Field
from castiron.ir.dtypes import DType

SOURCE, WEIGHT = "source", "weight"
_ITEMS = 256


def conversion(
    target: Target, old: DType, new: DType, shape: tuple[int, ...], strides: tuple[int, ...], pitch: int
) -> Launch:
    """Sizes are run-time numbers, so that one kernel serves all of a model's matrices."""
    rows, items = shape[0], shape[1] * old.block // new.block
    count = rows * (pitch // new.block)
    numbers = count, items, pitch // new.block, *strides
    return Launch.of(_convert, target, old, new, tasks=ceil_div(count, _ITEMS), numbers=numbers)


def _stored_item(start: Value, item: Field, live: Value) -> Value:
    """A file's blocks align only their halves."""
    halves = [
        masked_load(start.to(tl.pointer_type(tl.uint16)) + item.offset // 2 + i, live)
        for i in range(item.kind.itemsize // 2)
    ]
    if item.kind == HALF:
        return halves[0].to(tl.float16, bitcast=True).to(tl.float32)
    return halves[0].to(tl.uint32) | halves[1].to(tl.uint32) << 16


def _convert(tasks: Tasks, target: Target, old: DType, new: DType) -> None:
    count, items, pitch, row_stride, column_stride = map(number, range(5))
    for task in tasks():
        indices = task * _ITEMS + tl.arange(0, _ITEMS)
        row, item, live = indices // pitch, indices % pitch, indices < count
        source, weight, exists = (
            argument(SOURCE, pointer_to(old)),
            argument(WEIGHT, pointer_to(new)),
            live & (item < items),
        )
        if old in BLOCK_FORMATS:
            start = source + (row * row_stride + item) * old.item.itemsize
            stored = [_stored_item(start, each, exists) for each in BLOCK_FORMATS[old].items]
        else:
            start = source + row * row_stride + item * new.block * column_stride
            values = [masked_load(start + column * column_stride, exists) for column in range(new.block)]
            if new not in BLOCK_FORMATS:
                tl.store(weight + row * pitch + item, convert(target, values[0], old, new), live)
                continue
            stored = evaluate(BLOCK_FORMATS[new].encoder, *(widen(target, value, old) for value in values))
        format, start = BLOCK_FORMATS[new], weight + row * pitch * new.item.itemsize
        for (field, group), value in zip(format.arranged, evaluate(format.arranger, *stored), strict=True):
            place = field_address(format, start, field, pitch, item * format.groups + group)
            tl.store(place, value.to(ELEMENTS[field.kind]), live)
