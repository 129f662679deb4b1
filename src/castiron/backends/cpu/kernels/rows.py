"""Row-wise nodes that found no product to join."""

from collections.abc import Iterator

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.row_program import RowProgram
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.cpu.llvm import Value, ceil_div, loop, minimum
from castiron.primitives import CacheWrite

_TASK_VALUES = 8192  # Enough work to hide the cost of claiming it.


def row_tasks(frame: Frame, rows: Value, width: int) -> Iterator[Value]:
    """A parallel loop over rows."""
    batch = max(1, _TASK_VALUES // width)
    for task in frame.tasks(ceil_div(rows, batch)):
        yield from loop(task * batch, minimum(rows, (task + 1) * batch))


def map_rows(frame: Frame) -> None:
    node = frame.kernel.nodes[0]
    first = node.inputs[0] if isinstance(node.op, CacheWrite) else node.outputs[0]
    width = frame.forms[first].width
    for row in row_tasks(frame, frame.rows(first), width):
        RowProgram(frame, list(frame.kernel.nodes), row).store(0, width, width)


SKELETON = Skeleton((map_rows,))
