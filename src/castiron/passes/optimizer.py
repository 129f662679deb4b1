"""Adds clipping and the update, for whichever weights have gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from castiron.ir import optimizers
from castiron.ir.buffers import BufferSpec, Role, Scope
from castiron.ir.formula import trace
from castiron.ir.functions import zero
from castiron.ir.graph import Graph
from castiron.primitives import SCALAR, AddSquares, Map

MEASURE, UPDATE = "measure", "update"  # Segments. Between them, the host can refuse a gradient that is not finite.
GRADIENT_NORM, STEPS_DONE = "gradient_norm", "steps_done"


@dataclass(frozen=True)
class Optimizer:
    name: str
    weight_decay: float  # Of matrices only.
    clip: float | None
    momentum: float
    betas: tuple[float, float]
    epsilon: float

    @property
    def state(self) -> tuple[str, ...]:
        """What it keeps beside each weight, as `<weight>.<this>`."""
        return ("mean", "square") if self.name == "adamw" else ("velocity",) if self.momentum else ()

    def scalars(self, lr: float, step: int) -> dict[str, float]:
        """The inputs of update number `step`, from 1."""
        unbias = {f"unbias{i}": 1 / (1 - beta**step) for i, beta in enumerate(self.betas, 1)}
        return {"lr": lr} | (unbias if self.name == "adamw" else {})

    def rule(self, weight: BufferSpec) -> optimizers.Rule:
        decay = self.weight_decay if len(weight.shape) == 2 else 0.0
        if self.name == "adamw":
            return optimizers.adamw(*self.betas, self.epsilon, decay)
        return optimizers.sgd(self.momentum, decay)


def optimize(graph: Graph, gradients: Mapping[str, str], optimizer: Optimizer) -> Graph:
    result = Graph(dict(graph.buffers), list(graph.nodes))
    scalars = [BufferSpec(name, Role.INPUT, SCALAR) for name in optimizer.scalars(0, 1)]
    # The count of steps lives beside the weights, so that no interruption can come between the two.
    steps = BufferSpec(STEPS_DONE, Role.STATE, SCALAR)
    result.declare([*scalars, steps])

    measure, update = (partial(result.apply, segment=segment) for segment in (MEASURE, UPDATE))
    (squares,) = measure(Map(trace(zero, 1)), [steps], ["squares"])
    for gradient in result.specs(gradients.values()):
        (squares,) = measure(AddSquares(), [squares, gradient], [f"{gradient.name}.squares"], gradient.scope)
    clipping = Map(trace(optimizers.clipping(optimizer.clip), 1))
    _, clip = measure(clipping, [squares], [GRADIENT_NORM, "clip_factor"], Scope.GLOBAL, Role.OUTPUT)

    for weight, gradient in zip(result.specs(gradients), result.specs(gradients.values()), strict=True):
        state = [
            BufferSpec(f"{weight.name}.{kind}", Role.STATE, weight.shape, scope=weight.scope)
            for kind in optimizer.state
        ]
        result.declare(state)
        inputs = [weight, *state, gradient, clip, *scalars]
        op = Map(trace(optimizer.rule(weight), len(inputs)), in_place=True)
        update(op, inputs, [f"{each.name}.next" for each in (weight, *state)], weight.scope)
    update(Map(trace(optimizers.count_step, 1), in_place=True), [steps], [f"{STEPS_DONE}.next"])
    return result
