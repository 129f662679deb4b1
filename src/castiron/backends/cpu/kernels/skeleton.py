"""What a kind of kernel tells the back end."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from castiron.backends.cpu.frame import Phase
from castiron.backends.cpu.isa import Isa
from castiron.ir.buffers import BufferSpec, Panels
from castiron.ir.graph import Result
from castiron.ir.schedule import Kernel

Specs = Mapping[str, BufferSpec]


class Skeleton(NamedTuple):
    phases: tuple[Phase, ...]
    scratch: Callable[[Isa, Kernel, Specs], dict[str, Result]] = lambda isa, kernel, specs: {}
    layouts: Callable[[Isa, Kernel, Specs], dict[str, Panels]] = lambda isa, kernel, specs: {}
