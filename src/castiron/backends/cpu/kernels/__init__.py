"""The loops. Each skeleton takes whatever row-wise nodes were fused with its core."""

from castiron import primitives
from castiron.backends.cpu.kernels import chain, dropout, feedback, gather, loss, matmul, pack, rows, sample, sums
from castiron.backends.cpu.kernels.attention import backward, packed, paged
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.ir.graph import Primitive
from castiron.ir.schedule import Kernel

_BY_CORE: dict[type[Primitive], Skeleton] = {
    primitives.AddAt: gather.ADD_AT,
    primitives.AddRows: sums.ADD_ROWS,
    primitives.AddSquares: sums.ADD_SQUARES,
    primitives.Attention: paged.SKELETON,
    primitives.CrossEntropy: loss.FORWARD,
    primitives.CrossEntropyGradient: loss.BACKWARD,
    primitives.DropAlone: dropout.ALONE,
    primitives.DropoutMask: dropout.MASK,
    primitives.ShowMask: dropout.SHOW,
    primitives.Gather: gather.GATHER,
    primitives.Matmul: matmul.SKELETON,
    primitives.Pack: pack.SKELETON,
    primitives.Recall: feedback.RECALL,
    primitives.Remember: feedback.REMEMBER,
    primitives.Sample: sample.SKELETON,
    primitives.SelfAttention: packed.SKELETON,
    primitives.SelfAttentionGradient: backward.SKELETON,
}


def skeleton_for(kernel: Kernel) -> Skeleton:
    if kernel.chained:
        return chain.SKELETON
    return next((_BY_CORE[type(node.op)] for node in kernel.nodes if type(node.op) in _BY_CORE), rows.SKELETON)
