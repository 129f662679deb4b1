"""What a kind of kernel tells the back end."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from castiron.backends.gpu.frame import Frame, Launch
from castiron.ir.dims import Extent, Sizes, fixed, substitute

# Sizes with no bound run the code for the first of these that holds them, or for the last.
OPEN_GRADES = 32, 128, 512, 2048, 16384


class Skeleton(ABC):
    """Its constructor reserves scratch. `launches` runs for every new set of sizes, so it must trace nothing."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.node = frame, frame.kernel.nodes[0]

    @abstractmethod
    def launches(self, sizes: Sizes) -> Iterator[Launch]: ...

    def is_aligned(self, name: str, sizes: Sizes, unit: int) -> bool:
        """Whether at these sizes, a borrowed buffer is whole and aligned runs of `unit` values."""
        form = self.frame.forms[name]
        whole = all(size_of(each, sizes) % unit == 0 for each in (form.shape[-1], *form.strides[:-1]))
        return whole and form.strides[-1] == 1 and form.borrowed is not None and form.borrowed.alignment == 16

    def rows(self, name: str, sizes: Sizes) -> int:
        return size_of(self.frame.forms[name].shape[0], sizes)


def size_of(extent: Extent, sizes: Sizes) -> int:
    return fixed(substitute(extent, sizes))
