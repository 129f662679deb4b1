"""Cross-entropy and its gradient, a row of logits at a time."""

from castiron.backends.cpu.frame import Frame
from castiron.backends.cpu.kernels.rows import row_tasks
from castiron.backends.cpu.kernels.skeleton import Skeleton
from castiron.backends.cpu.llvm import (
    F32,
    F64,
    I32,
    I64,
    Index,
    Value,
    Variable,
    constants,
    intrinsic,
    maximum,
    select,
    vectors,
)
from castiron.backends.cpu.vector_math import LOG2_E, NEVER, exp2


def logit_vector(frame: Frame, logits: str, row: Value, first: Index, mask: Value | None) -> Value:
    values = frame.load(logits, row, first, mask)
    return values if mask is None else select(mask, values, NEVER)


def log_sum_exp(frame: Frame, logits: str, row: Value) -> Value:
    lanes, vocab = frame.isa.lanes, frame.forms[logits].width
    # In f32, the likeliest tokens would swamp the long tail, and the probabilities would add to more than one.
    peaks, sums = Variable((F32 * lanes)(NEVER)), Variable((F64 * lanes)(0))
    for first, mask in vectors(vocab, lanes):
        peaks.value = maximum(logit_vector(frame, logits, row, first, mask), peaks.value)
    peak = peaks.value.fold(maximum)
    for first, mask in vectors(vocab, lanes):
        sums.value += exp2((logit_vector(frame, logits, row, first, mask) - peak) * LOG2_E).to(F64)
    return peak + intrinsic("log", sums.value.sum().to(F32))


def cross_entropy(frame: Frame) -> None:
    (node,) = frame.kernel.nodes
    (logits, targets), (losses, log_sums) = node.inputs, node.outputs
    for row in row_tasks(frame, frame.length(logits), frame.forms[logits].width):
        log_sum = log_sum_exp(frame, logits, row)
        frame[losses][row] = log_sum - frame.row(logits, row)[frame[targets][row].to(I64)]
        if log_sums in frame.kernel.writes:
            frame[log_sums][row] = log_sum


def cross_entropy_gradient(frame: Frame) -> None:
    (node,) = frame.kernel.nodes
    logits, targets, log_sums, scale = node.inputs
    lanes, vocab = frame.isa.lanes, frame.forms[logits].width
    for row in row_tasks(frame, frame.length(logits), vocab):
        target, log_sum, factor = frame[targets][row], frame[log_sums][row], frame[scale][0]
        for first, mask in vectors(vocab, lanes):
            probabilities = exp2((frame.load(logits, row, first, mask) - log_sum) * LOG2_E)
            is_target = constants(I32, range(lanes)).eq(target - I64(first).to(I32))
            frame.store(
                node.outputs[0], row, first, select(is_target, probabilities - 1.0, probabilities) * factor, mask
            )


FORWARD, BACKWARD = Skeleton((cross_entropy,)), Skeleton((cross_entropy_gradient,))
