"""From a recipe to its two graphs. What the backward one reads of the forward one passes through the caller's hands."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dims import Shape
from castiron.ir.dtypes import I64, DType
from castiron.ir.formula import trace
from castiron.ir.functions import same
from castiron.ir.graph import Graph, Pattern
from castiron.ops.recipe import NUMBERS, Recipe, gradient_of, saved
from castiron.passes.backward import pull_back
from castiron.primitives import DropoutMask, Map

Forms = tuple[tuple[str, Shape, DType], ...]  # Of the inputs and the results.


class Boundary(NamedTuple):
    """A graph, and the buffers that the caller's names stand for."""

    graph: Graph
    inputs: dict[str, str]
    outputs: dict[str, str]

    def publish(self, name: str, buffer: str, dtype: DType, products: DType) -> None:
        """A copy is made if the buffer cannot lie in the caller's memory in that type. It joins its maker's kernel."""
        spec, readers = self.graph.buffers[buffer], self.graph.readers()[buffer]
        rounded = all(each.op.pattern is Pattern.PRODUCT and dtype == products for each in readers)
        if spec.role is not Role.ACTIVATION or spec.alias_of or not rounded:
            (spec,) = self.graph.apply(Map(trace(same, 1)), [spec], [f"{name}.copy"])
        self.graph.buffers[spec.name] = spec._replace(role=Role.OUTPUT, dtype=dtype)
        self.outputs[name] = spec.name

    def trimmed(self) -> "Boundary":
        used = {name for node in self.graph.nodes for name in node.inputs + node.outputs}
        graph = Graph({name: spec for name, spec in self.graph.buffers.items() if name in used}, self.graph.nodes)
        return Boundary(graph, {name: buffer for name, buffer in self.inputs.items() if buffer in used}, self.outputs)


def _traced(recipe: Recipe, forms: Forms) -> tuple[Boundary, dict[str, BufferSpec]]:
    given = {name: BufferSpec(name, Role.INPUT, (), I64) for name in NUMBERS}
    given |= {
        name: BufferSpec(name, Role.INPUT, axes, dtype) for name, axes, dtype in forms if name not in recipe.results
    }
    graph = Graph(dict(given))
    results = dict(zip(recipe.results, recipe.trace(graph, given), strict=True))
    return Boundary(graph, {name: name for name in given}, {}), results


def _differentiate(
    recipe: Recipe, forms: Forms, wanted: Iterable[str], reached: Iterable[str]
) -> tuple[Boundary, dict[str, str]]:
    """`reached` are the results that have gradients. Also gives the forward buffers that it needs, by their names."""
    (forward, results), dtypes, products = (
        _traced(recipe, forms),
        {name: dtype for name, _, dtype in forms},
        forms[0][2],
    )
    incoming = {
        results[name].name: BufferSpec(gradient_of(name), Role.INPUT, results[name].shape, dtypes[name])
        for name in reached
    }
    graph, gradients = pull_back(forward.graph, list(wanted), incoming)
    read = {name for node in graph.nodes for name in node.inputs}
    masks = [node for node in forward.graph.nodes if isinstance(node.op, DropoutMask) and node.outputs[0] in read]
    graph.nodes = [node._replace(backward=False) for node in masks + graph.nodes]

    public = {spec.name: name for name, spec in results.items() if name != "hidden"}
    needed = [name for node in forward.graph.nodes if node not in masks for name in node.outputs if name in read]
    kept = {public.get(buffer, saved(index)): buffer for index, buffer in enumerate(needed)}
    for name, buffer in kept.items():
        graph.buffers[buffer] = graph.buffers[buffer]._replace(role=Role.INPUT, dtype=dtypes.get(name, products))
    boundary = Boundary(graph, forward.inputs | kept | {spec.name: spec.name for spec in incoming.values()}, {})
    for name, gradient in zip(wanted, gradients, strict=True):
        boundary.publish(gradient_of(name), gradient, dtypes[name], products)
    return boundary.trimmed(), kept


@functools.lru_cache(1024)
def backward_graph(recipe: Recipe, forms: Forms, wanted: tuple[str, ...], reached: tuple[str, ...]) -> Boundary:
    return _differentiate(recipe, forms, wanted, reached)[0]


@functools.lru_cache(1024)
def forward_graph(recipe: Recipe, forms: Forms, wanted: tuple[str, ...]) -> Boundary:
    """Its outputs are the results, and then what the gradients of `wanted` will need."""
    (boundary, results), dtypes, products = (
        _traced(recipe, forms),
        {name: dtype for name, _, dtype in forms},
        forms[0][2],
    )
    kept = _differentiate(recipe, forms, wanted, recipe.results[:1])[1] if wanted else {}
    for name, buffer in ({name: spec.name for name, spec in results.items()} | kept).items():
        boundary.publish(name, buffer, dtypes.get(name, products), products)
    return boundary.trimmed()
