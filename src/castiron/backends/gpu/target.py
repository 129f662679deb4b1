"""What kernels need to know of a GPU."""

from typing import NamedTuple


class Target(NamedTuple):
    architecture: int | str  # NVIDIA's compute capability, as in 90, or AMD's name.
    processors: int
    shared_bytes: int  # The most that one program may take.
    interpreted: bool = False

    @property
    def is_nvidia(self) -> bool:
        return isinstance(self.architecture, int)

    @property
    def runs_ptx(self) -> bool:
        return self.is_nvidia and not self.interpreted

    @property
    def is_roomy(self) -> bool:
        """Whether it has the shared memory for which the largest tiles were chosen."""
        return self.shared_bytes >= 227 << 10

    @property
    def has_copy_engine(self) -> bool:
        """Whether tiles can be fetched whole, through tensor descriptors."""
        return isinstance(self.architecture, int) and self.architecture >= 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it still runs (programmatic dependent launch)."""
        return self.has_copy_engine and not self.interpreted
