"""Cross-entropy."""

from dataclasses import dataclass

import numpy as np

from castiron.ir.buffers import BufferSpec
from castiron.ir.dtypes import F32, I32, Array
from castiron.ir.graph import Backward, Primitive, Result, Specs, require

NO_TARGET = -1


@dataclass(frozen=True)
class CrossEntropy(Primitive):
    """Inputs: logits [rows, vocab] and targets [rows]. Outputs [rows]: the losses, and log(sum(exp(logits))).

    Only a device that asks for padding gets targets of `NO_TARGET`. Their losses mean nothing, and have no gradient.
    """

    exact_inputs = (0,)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        logits, targets = inputs
        require(targets.shape == logits.shape[:-1] and targets.dtype == I32, "each row needs a target", *inputs)
        return [Result(targets.shape, F32)] * 2

    def compute(self, *inputs: Array) -> list[Array]:
        logits, targets = inputs
        peaks = logits.max(1)
        log_sums = peaks + np.log(np.exp(logits - peaks[:, None]).sum(1))
        return [log_sums - logits[np.arange(len(targets)), targets], log_sums]

    def gradient(self, back: Backward, inputs: Specs, outputs: Specs, incoming: BufferSpec) -> None:
        back.add(inputs[0], *back.apply(CrossEntropyGradient(), *inputs, outputs[1], incoming))


@dataclass(frozen=True)
class CrossEntropyGradient(Primitive):
    """Inputs: logits, targets, the log sums, and scale [1], the gradient of every loss."""

    exact_inputs = (0,)

    def infer(self, *inputs: BufferSpec) -> list[Result]:
        logits, targets, log_sums, scale = inputs
        require(log_sums.shape == targets.shape and scale.shape == (1,), "losses share one gradient", *inputs)
        return [Result(logits.shape, F32)]

    def compute(self, *inputs: Array) -> list[Array]:
        logits, targets, log_sums, scale = inputs
        errors = np.exp(logits - log_sums[:, None]) - (np.arange(logits.shape[1]) == targets[:, None])
        return [errors * np.where(targets[:, None] == NO_TARGET, 0, scale)]
