"""Two layers of products, each with its own epilogue."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from castiron.errors import CastironError, require_number
from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import fixed
from castiron.ir.formula import trace
from castiron.ir.functions import multiply, times
from castiron.ir.graph import Graph, Primitive
from castiron.ir.philox import KEEP_ALL
from castiron.ops.elements import as_formula, as_text
from castiron.ops.library import Data, Library, fill, library_of, present
from castiron.ops.recipe import FLOAT_NAMES, MOST_ROWS, ROWS, Lying, Operand, Use, key_uses
from castiron.ops.seeds import resolve_key, threshold_of
from castiron.primitives import ADD, Draw, Dropout, DropoutMask, Map, Matmul


class _Layer(NamedTuple):
    """The names of its arguments."""

    weight: str
    scale: str
    bias: str
    gate: str
    gate_bias: str
    residual: str


_LAYERS = (
    _Layer("w", "scale1", "bias1", "gate", "gate_bias", "residual1"),
    _Layer("v", "scale2", "bias2", "gate2", "gate2_bias", "residual"),
)
_WEIGHTS = "w", "v", "gate", "gate2"
_ARRAYS = "a", *_WEIGHTS, "bias1", "bias2", "gate_bias", "gate2_bias", "residual1", "residual"


class Mlp(NamedTuple):
    epilogue1: str
    epilogue2: str
    constants: tuple[float, ...]  # The layers' scales, and then the epilogues' numbers.
    threshold1: int
    threshold2: int
    shows_hidden: bool

    @property
    def results(self) -> tuple[str, ...]:
        return ("result", "hidden") if self.shows_hidden else ("result",)

    def check(self, operands: Mapping[str, Operand]) -> dict[str, Use]:
        a = operands["a"]
        a.require(len(a.shape) > 0 and a.shape[-1] > 0, "be [..., in], with at least one column")
        a.require(math.prod(a.shape[:-1]) < MOST_ROWS, f"have fewer than {MOST_ROWS:,} rows")
        dtype, depth, rows = a.typed(FLOAT_NAMES), int(a.shape[-1]), a.shape[:-1]
        uses, wider = {"a": Use(a.shape, (ROWS, depth), dtype, Lying.EITHER_WAY)}, (a.dtype, "float32")
        for layer, result in zip(_LAYERS, ("hidden", "result"), strict=True):
            weight, *others = (operands.get(name) for name in layer)
            scale, bias, gate, gate_bias, residual = others
            assert weight
            weight.require(
                len(weight.shape) == 2 and weight.shape[0] == depth and weight.shape[1] > 0, f"be [{depth}, columns]"
            )
            width = int(weight.shape[1])
            for each in filter(None, (weight, gate)):
                each.require(each.shape == weight.shape, f"be shaped as {weight.name}")
                uses[each.name] = Use((depth, width), (width, depth), each.typed([a.dtype]), Lying.EITHER_WAY, True)
            for each in filter(None, (scale, bias, gate_bias)):
                each.require(each.shape == (width,), f"be [{width}]")
                each.require(each is not gate_bias or gate is not None, f"come with {layer.gate}")
                uses[each.name] = Use((width,), (width,), each.typed(wider))
            uses[result] = Use((*rows, width), (ROWS, width), dtype, Lying.EITHER_WAY)
            if residual:
                residual.require_broadcast((*rows, width))
                uses[residual.name] = uses[result]._replace(dtype=residual.typed(wider), lying=Lying.ANYHOW)
            depth = width
        uses["result"] = uses["result"]._replace(dtype=uses.get("residual", uses["a"]).dtype)
        return {name: use for name, use in uses.items() if name != "hidden" or self.shows_hidden} | key_uses(operands)

    def trace(self, graph: Graph, given: Mapping[str, BufferSpec]) -> list[BufferSpec]:
        def apply(op: Primitive, *inputs: BufferSpec) -> BufferSpec:
            return graph.apply(op, inputs, [f"{op.name}_{len(graph.nodes)}"])[0]

        def plus(x: BufferSpec, name: str) -> BufferSpec:
            return apply(ADD, x, given[name]) if name in given else x

        outputs, epilogues = [given["a"]], (self.epilogue1, self.epilogue2)
        settings = zip(_LAYERS, epilogues, self.constants, (self.threshold1, self.threshold2), strict=False)
        for index, (layer, epilogue, scale, threshold) in enumerate(settings):
            x, *gates = (
                apply(Matmul(), outputs[-1], given[name]) for name in (layer.weight, layer.gate) if name in given
            )
            if layer.scale in given:
                x = apply(Map(trace(multiply, 2)), x, given[layer.scale])
            elif scale != 1:
                x = apply(Map(trace(times(scale), 1)), x)
            operands = [*(plus(gate, layer.gate_bias) for gate in gates), x := plus(x, layer.bias)]
            if epilogue or gates:
                x = apply(Map(as_formula(epilogue, self.constants, bool(gates))), *operands)
            if threshold < KEEP_ALL:
                draw = Draw(threshold, index)
                x = apply(
                    Dropout(draw.scale),
                    x,
                    apply(DropoutMask(draw, fixed(x.shape[1]), ROWS), given["seed"], given["offset"]),
                )
            outputs.append(plus(x, layer.residual))
        _, hidden, result = outputs
        return [result, hidden]


def mlp(
    a: Data,
    w: Data,
    v: Data,
    bias1: Data = None,
    bias2: Data = None,
    activation: Any = "gelu_tanh",
    gate: Data = None,
    residual: Data = None,
    out: Data = None,
    hidden_out: Data = None,
    *,
    epilogue1: Any = None,
    epilogue2: Any = None,
    scale1: Any = None,
    scale2: Any = None,
    gate_bias: Data = None,
    gate2: Data = None,
    gate2_bias: Data = None,
    residual1: Data = None,
    dropout1: float = 0.0,
    dropout2: float = 0.0,
    seed: Any = None,
    offset: Any = None,
) -> Data:
    """activation(a @ w + bias1) @ v + bias2 + residual, as one kernel where that is faster. See docs/ops.md."""
    library = library_of("a", a)
    inputs = present(library, _ARRAYS, (a, w, v, gate, gate2, bias1, bias2, gate_bias, gate2_bias, residual1, residual))
    outs, constants = present(library, ("result", "hidden"), (out, hidden_out)), [1.0, 1.0]
    for index, (name, scale) in enumerate((("scale1", scale1), ("scale2", scale2))):
        if isinstance(scale, library.kind):
            inputs[name] = scale
        elif scale is not None:
            constants[index] = require_number(name, scale, -3e38, 3e38)
    first = (
        as_text("activation", activation, constants)
        if epilogue1 is None
        else as_text("epilogue1", epilogue1, constants)
    )
    second, rates = (
        as_text("epilogue2", epilogue2, constants),
        (threshold_of("dropout1", dropout1), threshold_of("dropout2", dropout2)),
    )
    recipe = Mlp(first, second, tuple(constants), *rates, hidden_out is not None)
    if w is None or v is None:
        raise CastironError("w and v must both be given.")
    if max(w.ndim, v.ndim) <= 2:
        return _apply(library, recipe, inputs, outs, seed, offset)[0]
    results = _each_matrix(library, recipe, inputs, seed, offset, itertools.count(0, 2))
    for name, result in zip(recipe.results, results, strict=True):
        if name in outs:
            fill(library, name, outs[name], result)
    return results[0] if out is None else out


def _apply(
    library: Library, recipe: Mlp, inputs: dict[str, Data], outs: dict[str, Data], seed: Any, offset: Any
) -> Sequence[Data]:
    draws = min(recipe.threshold1, recipe.threshold2) < KEEP_ALL
    tensors, numbers = resolve_key(library, inputs["a"].device, seed, offset, 2) if draws else ({}, [])
    return library.apply(recipe, inputs | tensors, numbers, outs)


def _each_matrix(
    library: Library, recipe: Mlp, inputs: dict[str, Data], seed: Any, offset: Any, later: Iterator[int]
) -> Sequence[Data]:
    """Takes off the first of the leading axes, until the weights have none."""
    if all(inputs[name].ndim <= 2 for name in _WEIGHTS if name in inputs):
        return _apply(
            library,
            recipe,
            inputs,
            {},
            seed,
            None if seed is None and offset is None else next(later) + (0 if offset is None else offset),
        )
    rank = max(each.ndim for each in inputs.values())
    leading = {name: list(each) for name, each in inputs.items() if each.ndim == rank}
    count = max(map(len, leading.values()))
    if not count or any(len(each) not in (1, count) for each in leading.values()):
        found = ", ".join(f"{name} has {len(each)}" for name, each in leading.items())
        raise CastironError(f"Leading axes must broadcast, and not be empty, but along one of them {found}.")
    parts = [
        _each_matrix(
            library,
            recipe,
            inputs | {name: each[index % len(each)] for name, each in leading.items()},
            seed,
            offset,
            later,
        )
        for index in range(count)
    ]
    return [library.stack(each) for each in zip(*parts, strict=True)]
