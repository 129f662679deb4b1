"""The loops. Each skeleton takes whatever row-wise nodes were fused with its core."""

from castiron import primitives
from castiron.backends.gpu.frame import Frame
from castiron.backends.gpu.kernels import dropout, feedback, gather, loss, rows, sample, weights
from castiron.backends.gpu.kernels.attention import backward, packed, paged
from castiron.backends.gpu.kernels.matmul import kernel as matmul
from castiron.backends.gpu.kernels.matmul.chain import ChainKernel
from castiron.backends.gpu.kernels.skeleton import Skeleton
from castiron.ir.graph import Primitive

_BY_CORE: dict[type[Primitive], type[Skeleton]] = {
    primitives.AddAt: gather.AddAtKernel,
    primitives.AddSquares: weights.WeightsKernel,
    primitives.Attention: paged.PagedKernel,
    primitives.CrossEntropy: loss.LossKernel,
    primitives.CrossEntropyGradient: loss.LossKernel,
    primitives.DropAlone: dropout.AloneKernel,
    primitives.DropoutMask: dropout.MaskKernel,
    primitives.ShowMask: dropout.ShowKernel,
    primitives.Gather: gather.GatherKernel,
    primitives.Matmul: matmul.MatmulKernel,
    primitives.Recall: feedback.RecallKernel,
    primitives.Remember: feedback.RememberKernel,
    primitives.Sample: sample.SampleKernel,
    primitives.SelfAttention: packed.PackedKernel,
    primitives.SelfAttentionGradient: backward.BackwardKernel,
}


def skeleton_for(frame: Frame) -> Skeleton:
    kernel = frame.kernel
    if kernel.chained:
        return ChainKernel(frame)
    for node in kernel.nodes:
        if type(node.op) in _BY_CORE:
            return _BY_CORE[type(node.op)](frame)
    whole = all(node.op.updates or isinstance(node.op, primitives.Pack) for node in kernel.nodes)
    apart = len({rows.walked_shape(frame, node) for node in kernel.nodes}) > 1
    return weights.WeightsKernel(frame) if whole and apart else rows.RowKernel(frame)
