"""Compares a back end's buffers with what the reference makes of the same inputs.

Each operation is judged on the inputs that the back end itself had, so rounding does not add up along the layers,
and the first buffer that is wrong is where the fault lies.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from castiron import formats
from castiron.generate.capture import Capturer
from castiron.generate.model import Model
from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dtypes import F32, INTEGERS, Array
from castiron.ir.graph import Node, Specs
from castiron.runtime.weights import Rows, row_slices

# Relative errors. Block formats round a product's input to 8 bits, and a softmax magnifies the rounding of its scores.
_SAME_BITS, _IN_F32, _IN_16_BITS, _COARSE = 1e-12, 1e-3, 0.03, 0.15


class Finding(NamedTuple):
    buffer: str
    operation: str
    row: int  # The worst one.
    error: float
    tolerance: float

    @property
    def diverges(self) -> bool:
        return not self.error <= self.tolerance


def _tolerance(specs: Specs) -> float:
    types = {spec.dtype for spec in specs} - {F32, *INTEGERS}
    if not types:
        return _IN_F32
    return _COARSE if any(spec.dtype.block > 1 or spec.short_name == "attn_output" for spec in specs) else _IN_16_BITS


def _compare(name: str, operation: str, got: Array, want: Array, tolerance: float) -> Finding:
    """Row by row, since a first token's huge values would hide all the others."""
    got, want = (np.moveaxis(each, 1, 0) if each.ndim == 3 else each for each in (got, want))  # Caches.
    sizes, errors = (np.linalg.norm(each.reshape(len(each), -1), axis=1) for each in (want, got - want))
    relative = np.nan_to_num(errors / np.maximum(sizes, np.median(sizes) + 1e-20), nan=np.inf, posinf=np.inf)
    return Finding(name, operation, int(relative.argmax()), float(relative.max()), tolerance)


class Check:
    def __init__(self, model: Model, weights: Mapping[str, Rows], ids: Sequence[int]) -> None:
        self._model, self._weights, self._ids = model, weights, ids
        self._capture = Capturer(model.program)
        self._graph = self._capture.graph
        self._cuts = [cut for cut in (len(ids) - 5, len(ids) - 1) if cut > 0]  # Kernels differ for many, few and one.
        specs = self._graph.buffers.values()
        self._values = self._captured([each.name for each in specs if each.role is not Role.WEIGHT])

    def findings(self) -> Iterator[Finding]:
        """In the order of the graph."""
        for node in self._graph.nodes:
            inputs = self._graph.specs(node.inputs)
            given = list(map(self._given, inputs))
            for spec, values in zip(inputs, given, strict=True):
                if spec.role is Role.WEIGHT:
                    yield _compare(spec.name, "loading", self._captured([spec.name])[spec.name], values, _IN_16_BITS)
            yield self._judge(node, given)
        yield from self._judge_fusion()

    def _captured(self, names: list[str]) -> dict[str, Array]:
        found = self._capture(self._ids, list(filter(self._capture.is_computed, names)), self._cuts)
        return {name: values for name, values in found.items() if values is not None}

    def _given(self, spec: BufferSpec) -> Array:
        if spec.role is not Role.WEIGHT:
            return self._values[spec.name].copy()
        source, shape = self._weights[self._graph.owner(spec.name)], self._model.plan.buffers[spec.name].shape
        return np.concatenate(
            [formats.decode(formats.converted(source(each), spec.dtype)) for each in row_slices(shape)]
        )

    def _judge(self, node: Node, given: list[Array]) -> Finding:
        inputs, output = self._graph.specs(node.inputs), self._graph.buffers[node.outputs[0]]
        with np.errstate(all="ignore"):
            want = node.op.compute(*given)[0]
        name, operation = self._graph.owner(output.name), f"{node.op.name} of {', '.join(node.inputs[:3])}"
        return _compare(name, operation, self._values[output.name], want, _tolerance([*inputs, output]))

    def _judge_fusion(self) -> Iterator[Finding]:
        """Keeping every buffer takes the kernels apart, so what the fused ones write must agree with those."""
        compiled = self._model.program.compiled
        written = [name for kernel in compiled.schedule.kernels for name in kernel.writes if name in self._values]
        tolerance = _SAME_BITS if compiled.backend.traits.invariant else _tolerance(list(self._graph.buffers.values()))
        for name, values in self._captured(written).items():
            yield _compare(name, "its fused kernel", values, self._values[name], tolerance)
