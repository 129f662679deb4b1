"""The only place that orders the passes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from castiron.backends import Backend
from castiron.ir.buffers import Role
from castiron.ir.dims import Sizes
from castiron.ir.dtypes import BF16, DType
from castiron.ir.graph import Graph
from castiron.ir.schedule import Schedule
from castiron.ir.verify import verify
from castiron.passes.backward import backward
from castiron.passes.chain import chain
from castiron.passes.fuse import fuse
from castiron.passes.narrow import narrow
from castiron.passes.optimizer import Optimizer, optimize
from castiron.passes.pack import pack_operands, unpack_operands
from castiron.passes.plan import ALIGNMENT, Plan, plan
from castiron.passes.precision import lower_for_tiles, lower_precision, round_factors
from castiron.passes.recompute import recompute
from castiron.passes.regroup import regroup

EVALUATE = "evaluate"


@dataclass(frozen=True)
class Compiled:
    """Everything about a program that can be known without memory or weights."""

    backend: Backend
    graph: Graph  # As it was before fusion.
    schedule: Schedule
    plan: Plan
    bounds: Sizes
    guarded: bool

    def offsets(self, start: int, lent: Mapping[str, int]) -> dict[str, int]:
        """Of every buffer that has bytes, if the plan begins at `start`. Weights that it lacks are among `lent`."""
        buffers = self.plan.buffers
        own = {name: start + each.offset for name, each in buffers.items() if each.offset is not None}
        return {
            name: offset for name, offset in lent.items() if name in buffers and buffers[name].spec.role is Role.WEIGHT
        } | own


@dataclass(frozen=True)
class Training:
    """Asks for a graph's loss to be differentiated, and for the weights to be updated."""

    weights: Sequence[str]
    losses: Collection[str]
    scale: str  # An input [1]: the factor on the losses' sum.
    optimizer: Optimizer
    dtype: DType  # Of the products.
    recompute: bool
    evaluation: Graph  # The same weights without dropout. It becomes the segment `EVALUATE`.


def compile(
    graph: Graph,
    backend: Backend,
    bounds: Sizes,
    training: Training | None = None,
    *,
    guard: bool = False,
    layer_names: Collection[str] = (),
) -> Compiled:
    tiled = backend.traits.tiled
    graph = _for_training(graph, training, tiled) if training else lower_precision(narrow(graph), tiled=tiled)
    return schedule(unpack_operands(graph) if tiled else graph, backend, bounds, guard=guard, layer_names=layer_names)


def schedule(
    graph: Graph,
    backend: Backend,
    bounds: Sizes,
    *,
    guard: bool = False,
    layer_names: Collection[str] = (),
    lent: Collection[str] = (),
) -> Compiled:
    """The second half of `compile`, from a finished graph to its kernels and its plan."""
    verify(graph)
    # On a GPU, a chain would change the bits of a model's products, which backward must be able to repeat.
    fused = regroup(fuse(graph)) if backend.traits.tiled else chain(fuse(graph), backend.chains)
    lowered = backend.lower(fused, bounds)
    return Compiled(backend, graph, lowered, plan(lowered, bounds, ALIGNMENT * guard, layer_names, lent), bounds, guard)


def compile_function(graph: Graph, backend: Backend, bounds: Sizes, dtype: DType) -> Schedule:
    """For a graph of borrowed inputs and outputs, whose products are in `dtype`. It is planned once sizes are known."""
    graph = round_factors(graph, dtype)
    verify(graph)
    fused = regroup(fuse(graph)) if backend.traits.tiled else fuse(pack_operands(graph, (), dtype))
    return backend.lower(chain(fused, backend.chains), bounds)


def _for_training(forward: Graph, training: Training, tiled: bool) -> Graph:
    graph, gradients = backward(forward, training.weights, training.losses, training.scale)
    graph = lower_precision(pack_operands(graph, training.weights, training.dtype), training.dtype == BF16, tiled)
    if tiled and training.dtype == BF16:
        graph = lower_for_tiles(graph)
    graph = recompute(graph, whole_layers=training.recompute)
    evaluation = lower_precision(pack_operands(training.evaluation, training.weights, training.dtype), tiled=tiled)
    renamed: dict[str, str] = {}
    for node in evaluation.nodes:
        graph.repeat(node._replace(segment=EVALUATE), evaluation.buffers, f".{EVALUATE}", renamed)
    return optimize(graph, gradients, training.optimizer)
