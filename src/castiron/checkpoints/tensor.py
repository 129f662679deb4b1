"""A tensor in a file, mapped on demand."""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from castiron.errors import CastironError
from castiron.formats import WEIGHT_DTYPES
from castiron.ir.dtypes import DType


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int

    def format(self) -> DType:
        if self.dtype not in WEIGHT_DTYPES:
            raise CastironError(
                f"Tensor {self.name} in {self.path} is stored as {self.dtype.upper()}. "
                f"Use a checkpoint whose formats are among {', '.join(WEIGHT_DTYPES).upper()}."
            )
        return WEIGHT_DTYPES[self.dtype]

    def map(self) -> np.ndarray:
        """A read-only view of the file, as its format's items. The pages leave the process with the last view."""
        dtype = self.format()
        items = np.frombuffer(self._map_bytes(dtype.nbytes(math.prod(self.shape))), dtype.item)
        return items.reshape([*self.shape[:-1], *(width // dtype.block for width in self.shape[-1:])])

    def _map_bytes(self, size: int) -> memoryview:
        if size == 0:  # To mmap, a length of zero means the whole file.
            return memoryview(b"")
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb") as file:
                pages = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_READ, offset=self.offset - lead)
        except (OSError, ValueError) as error:
            raise CastironError(
                f"Cannot map tensor {self.name} from {self.path} ({error}). If the file changed, load the model again."
            ) from error
        return memoryview(pages)[lead:]
