"""From a recipe to its two graphs. What the backward one reads of the forward one passes through the caller's hands."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dims import Shape
from castiron.ir.dtypes import F32, I64, DType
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


class _Traced:
    def __init__(self, recipe: Recipe, forms: Forms) -> None:
        self._dtypes, self._products = {name: dtype for name, _, dtype in forms}, forms[0][2]
        given = {name: BufferSpec(name, Role.INPUT, (), I64) for name in NUMBERS}
        given |= {
            form[0]: BufferSpec(form[0], Role.INPUT, *form[1:]) for form in forms if form[0] not in recipe.results
        }
        self._graph, self._inputs = Graph(dict(given)), {name: name for name in given}
        self._results = dict(zip(recipe.results, recipe.trace(self._graph, given), strict=False))

    def _stored_as(self, name: str, buffer: str) -> DType:
        """Saved matrices are rounded as the products' factors are."""
        return self._dtypes.get(name, self._products if len(self._graph.buffers[buffer].shape) == 2 else F32)

    def backward(self, wanted: Sequence[str], reached: Sequence[str]) -> tuple[Boundary, dict[str, str]]:
        """`reached` are the results that have gradients. Also gives the forward buffers that it reads, by name."""
        incoming = {
            spec.name: BufferSpec(gradient_of(name), Role.INPUT, spec.shape, self._dtypes[name])
            for name, spec in self._results.items()
            if name in reached
        }
        graph, gradients = pull_back(self._graph, wanted, incoming)
        read = {name for node in graph.nodes for name in node.inputs}
        masks = [node for node in self._graph.nodes if isinstance(node.op, DropoutMask) and node.outputs[0] in read]
        graph.nodes = [node._replace(backward=False) for node in masks + graph.nodes]

        needed = [name for node in self._graph.nodes if node not in masks for name in node.outputs if name in read]
        kept = {name: spec.name for name, spec in self._results.items() if spec.name in needed and name != "hidden"}
        kept |= {
            saved(index): name for index, name in enumerate([each for each in needed if each not in kept.values()])
        }
        for name, buffer in kept.items():
            graph.buffers[buffer] = graph.buffers[buffer]._replace(role=Role.INPUT, dtype=self._stored_as(name, buffer))
        boundary = Boundary(graph, self._inputs | kept | {spec.name: spec.name for spec in incoming.values()}, {})
        for name, gradient in zip(wanted, gradients, strict=True):
            boundary.publish(gradient_of(name), gradient, self._dtypes[name], self._products)
        return boundary.trimmed(), kept

    def forward(self, wanted: Sequence[str]) -> Boundary:
        boundary, kept = Boundary(self._graph, self._inputs, {}), self.backward(wanted, ["result"])[1]
        for name, buffer in ({name: spec.name for name, spec in self._results.items()} | kept).items():
            boundary.publish(name, buffer, self._stored_as(name, buffer), self._products)
        return boundary.trimmed()


@functools.lru_cache(1024)
def backward_graph(recipe: Recipe, forms: Forms, wanted: tuple[str, ...], reached: tuple[str, ...]) -> Boundary:
    return _Traced(recipe, forms).backward(wanted, reached)[0]


@functools.lru_cache(1024)
def forward_graph(recipe: Recipe, forms: Forms, wanted: tuple[str, ...]) -> Boundary:
    """Its outputs are the results, and then what the gradients of `wanted` will need."""
    return _Traced(recipe, forms).forward(wanted)
