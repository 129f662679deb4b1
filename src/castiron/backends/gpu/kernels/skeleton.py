"""What a kind of kernel tells the back end."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from castiron.backends.gpu.frame import Frame, Launch
from castiron.ir.dims import Extent, Sizes, fixed, substitute


class Skeleton(ABC):
    """Its constructor reserves scratch. `launches` runs for every new set of sizes, so it must trace nothing."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.node = frame, frame.kernel.nodes[0]

    @abstractmethod
    def launches(self, sizes: Sizes) -> Iterator[Launch]: ...

    def rows(self, name: str, sizes: Sizes) -> int:
        return size_of(self.frame.forms[name].shape[0], sizes)


def size_of(extent: Extent, sizes: Sizes) -> int:
    return fixed(substitute(extent, sizes))
