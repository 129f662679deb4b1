"""The loops. Each skeleton takes whatever row-wise nodes were fused with its core."""

from castiron.backends.cpu.kernels import attention, gather, matmul, rows, sample
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.ir.graph import Primitive
from castiron.ir.schedule import Kernel
from castiron.primitives import Attention, Gather, Matmul, Sample

_BY_CORE: dict[type[Primitive], Skeleton] = {
    Attention: attention.SKELETON,
    Gather: gather.SKELETON,
    Matmul: matmul.SKELETON,
    Sample: sample.SKELETON,
}


def skeleton_for(kernel: Kernel) -> Skeleton:
    return next((_BY_CORE[type(node.op)] for node in kernel.nodes if type(node.op) in _BY_CORE), rows.SKELETON)
