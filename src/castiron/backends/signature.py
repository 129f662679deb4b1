"""A kernel of the schedule, stripped to what its code depends on."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from castiron.ir.buffers import Borrowed, BufferSpec, Panels
from castiron.ir.dims import Dim, Shape, fixed, substitute, symbols
from castiron.ir.dtypes import DType
from castiron.ir.graph import Node
from castiron.ir.schedule import Kernel


class Form(NamedTuple):
    """All that code depends on in a buffer."""

    shape: Shape
    dtype: DType
    layout: Panels | None
    borrowed: Borrowed | None = None

    @property
    def width(self) -> int:
        return fixed(self.shape[-1])

    @property
    def strides(self) -> Shape:
        """Only a borrowed buffer states them."""
        return self.borrowed.strides if self.borrowed else ()

    @property
    def column_major(self) -> bool:
        return len(self.strides) == 2 and self.strides[0] == 1 != self.strides[1]

    def renamed(self, names: Mapping[Dim, Dim]) -> "Form":
        shape, strides = (tuple(substitute(each, names) for each in part) for part in (self.shape, self.strides))
        return self._replace(shape=shape, borrowed=self.borrowed and self.borrowed._replace(strides=strides))


def dims_of(forms: Iterable[Form]) -> list[Dim]:
    return list(dict.fromkeys(dim for form in forms for extent in form.shape + form.strides for dim in symbols(extent)))


@functools.cache
def _anonymous(forms: tuple[Form, ...]) -> tuple[tuple[Form, ...], list[Dim]]:
    names = {dim: Dim(f"d{index}") for index, dim in enumerate(dims_of(forms))}
    return tuple(form.renamed(names) for form in forms), [*names]


class Signature(NamedTuple):
    """A kernel with its buffers and sizes renamed by position, so that every layer shares one compiled copy."""

    kernel: Kernel
    forms: tuple[tuple[str, Form], ...]

    @staticmethod
    def of(kernel: Kernel, specs: dict[str, BufferSpec]) -> tuple["Signature", list[str | Dim | int]]:
        """Also gives the routine's arguments: the operands, the run-time sizes, and the site if there is one."""
        local = {name: f"b{index}" for index, name in enumerate((*kernel.operands, *kernel.absorbed))}

        def rename(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple([local[name] for name in names])

        nodes = tuple(Node(node.op, rename(node.inputs), rename(node.outputs)) for node in kernel.nodes)
        forms, dims = _anonymous(
            tuple(Form(each.shape, each.dtype, each.layout, each.borrowed) for each in map(specs.__getitem__, local))
        )
        renamed = Kernel(nodes, rename(kernel.reads), rename(kernel.writes), rename(kernel.scratch), kernel.chained)
        sites = [node.op.site for node in nodes if node.op.site is not None]
        return Signature(renamed, tuple(zip(local.values(), forms, strict=True))), [*kernel.operands, *dims, *sites]
