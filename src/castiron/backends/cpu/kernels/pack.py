"""Packs a product's right operand: within a step, or once at load, from a checkpoint."""

from castiron.backends.cpu.dots import dot_for
from castiron.backends.cpu.frame import Frame, Routine
from castiron.backends.cpu.isa import Isa
from castiron.backends.cpu.kernels.panels import Lines, Packer, column_lines, row_lines
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.signature import Form, Signature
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


def loading_routine(source: DType, transposed: bool, target: BufferSpec) -> Routine:
    """Its arguments: the source, the target, the target's rows and columns, and the source's pitch in elements."""
    forms = {
        "target": Form((_ROWS, _COLUMNS), target.dtype, target.layout),
        "source": Form((_COLUMNS if transposed else _ROWS, _PITCH), source, None),
    }
    return Routine(load, Signature(Kernel((), ("source",), ("target",)), tuple(forms.items())))


SKELETON = Skeleton((pack,))
