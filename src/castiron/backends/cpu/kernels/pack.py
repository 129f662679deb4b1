"""Packs a product's right operand: within a step, or once at load, from a checkpoint."""

from castiron.backends.cpu.blocks import BlockPanel, stored_items
from castiron.backends.cpu.dots import dot_for
from castiron.backends.cpu.frame import Frame, Routine
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.panels import Lines, Packer, column_lines, panel_step, row_lines
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.cpu.llvm import ceil_div, first_lanes, loop
from castiron.backends.signature import Form, Signature
from castiron.formats import BLOCK_FORMATS
from castiron.ir.buffers import BufferSpec, Panels
from castiron.ir.dims import Dim
from castiron.ir.dtypes import DType
from castiron.ir.schedule import Kernel
from castiron.primitives import Pack

_ROWS, _COLUMNS, _PITCH = map(Dim, ("rows", "columns", "pitch"))


def right_layout(isa: Isa, dtype: DType) -> Panels:
    return Panels(isa.panel_rows, dot_for(isa, dtype).run)


def lines_of(frame: Frame, name: str) -> tuple[Lines, bool]:
    """Also says whether they are its columns."""
    form, rows, columns = frame.forms[name], frame.length(name), frame.length(name, 1)
    if form.layout:
        return column_lines(frame.isa, frame[name], form.dtype, form.layout, rows, columns), True
    if form.column_major:
        return row_lines(frame.isa, frame[name], form.dtype, frame.step(name), columns, rows), True
    pitch = frame.size(form.strides[0]) if form.borrowed else columns
    return row_lines(frame.isa, frame[name], form.dtype, pitch, rows, columns), False


def _pack_into(frame: Frame, target: str, source: Lines, across: bool) -> None:
    _, dtype, layout, _ = frame.forms[target]
    assert layout
    packer = Packer(frame.isa, source, across, frame[target], dtype, layout)
    for band in frame.tasks(packer.bands()):
        packer.pack_band(band)


def pack(frame: Frame) -> None:
    (node,) = frame.kernel.nodes
    assert isinstance(node.op, Pack)
    lines, are_columns = lines_of(frame, node.inputs[0])
    _pack_into(frame, node.outputs[0], lines, across=node.op.transposed != are_columns)


def load(frame: Frame) -> None:
    (lines, _), dtype, *_ = frame.forms["source"]
    across = lines == _COLUMNS
    sizes = (frame.size(each) for each in (_PITCH, lines, _ROWS if across else _COLUMNS))
    _pack_into(frame, "target", row_lines(frame.isa, frame["source"], dtype, *sizes), across)


def load_blocks(frame: Frame) -> None:
    isa, (_, dtype, layout, _) = frame.isa, frame.forms["target"]
    assert layout
    block, (pitch, rows, columns) = BLOCK_FORMATS[dtype], (frame.size(each) for each in (_PITCH, _ROWS, _COLUMNS))
    for panel in frame.tasks(ceil_div(rows, layout.rows)):
        for row in loop(panel * layout.rows, (panel + 1) * layout.rows, isa.lanes):
            for index in loop(columns):
                start, live = (
                    frame["source"] + (row * pitch + index) * dtype.item.itemsize,
                    first_lanes(rows - row, isa.lanes),
                )
                items = stored_items(isa, block, start, pitch * dtype.item.itemsize, live)
                step = panel_step(frame["target"], dtype, layout, columns * dtype.block, row, index * dtype.block)
                BlockPanel(isa, block, step, layout.rows).store(row % layout.rows, items)


def loading_routine(source: DType, transposed: bool, target: BufferSpec) -> Routine:
    """Its arguments: the source, the target, the rows and columns, and the source's pitch, all in its items."""
    forms = {
        "target": Form((_ROWS, _COLUMNS), target.dtype, target.layout),
        "source": Form((_COLUMNS if transposed else _ROWS, _PITCH), source, None),
    }
    phase = load_blocks if source in BLOCK_FORMATS else load
    return Routine(phase, Signature(Kernel((), ("source",), ("target",)), tuple(forms.items())))


SKELETON = Skeleton((pack,))
