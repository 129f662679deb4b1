"""Row-wise nodes that found no product to join."""

from collections.abc import Iterator

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.row_program import RowProgram
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.cpu.llvm import Value, ceil_div, loop, minimum

_TASK_VALUES = 8192  # Enough work to hide the cost of claiming it.


def row_tasks(frame: Frame, rows: Value, width: int) -> Iterator[Value]:
    """A parallel loop over rows."""
    batch = max(1, _TASK_VALUES // width)
    for task in frame.tasks(ceil_div(rows, batch)):
        yield from loop(task * batch, minimum(rows, (task + 1) * batch))


def map_rows(frame: Frame) -> None:
    first = frame.kernel.nodes[0].inputs[0]
    width = frame.forms[first].width
    for row in row_tasks(frame, frame.length(first), width):
        RowProgram(frame, list(frame.kernel.nodes), row).store(0, width, width)


SKELETON = Skeleton((map_rows,))
