"""Turns rows of a checkpoint's matrix into a weight's type and layout."""

from castiron.backends.gpu.frame import Launch, Tasks, field_address, masked_load, number
from castiron.backends.gpu.maths import convert, evaluate, pointer_to, widen
from castiron.backends.gpu.source import argument, ceil_div, tl
from castiron.backends.gpu.target import Target
from castiron.formats import BLOCK_FORMATS
from castiron.ir.dtypes import DType

SOURCE, WEIGHT = "source", "weight"
_ITEMS = 256


def conversion(
    target: Target, old: DType, new: DType, shape: tuple[int, ...], strides: tuple[int, ...], pitch: int
) -> Launch:
    """Sizes are run-time numbers, so that one kernel serves all of a model's matrices."""
    rows, items = shape[0], shape[1] // new.block
    count = rows * (pitch // new.block)
    numbers = count, items, pitch // new.block, *strides
    return Launch.of(_convert, target, old, new, tasks=ceil_div(count, _ITEMS), numbers=numbers)


def _convert(tasks: Tasks, target: Target, old: DType, new: DType) -> None:
    count, items, pitch, row_stride, column_stride = map(number, range(5))
    for task in tasks():
        indices = task * _ITEMS + tl.arange(0, _ITEMS)
        row, item, live = indices // pitch, indices % pitch, indices < count
        start = argument(SOURCE, pointer_to(old)) + row * row_stride + item * new.block * column_stride
        values = [masked_load(start + column * column_stride, live & (item < items)) for column in range(new.block)]
        if new not in BLOCK_FORMATS:
            tl.store(argument(WEIGHT, pointer_to(new)) + row * pitch + item, convert(target, values[0], old, new), live)
            continue
        format, start = BLOCK_FORMATS[new], argument(WEIGHT, pointer_to(new)) + row * pitch * new.item.itemsize
        fields = evaluate(format.encoder, *(widen(target, value, old) for value in values))
        for field, value in zip(format.fields, fields, strict=True):
            tl.store(field_address(start, field, pitch, item), value.to(tl.float16) if field.is_half else value, live)
