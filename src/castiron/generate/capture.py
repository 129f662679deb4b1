"""Any named buffer's values for a text, from a second program over the model's own weights."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from castiron import formats
from castiron.errors import CastironError
from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dims import Sizes, round_up
from castiron.ir.dtypes import I32, Array
from castiron.ir.graph import Graph
from castiron.models.buffers import CACHE_TOKENS, LAYER_NAMES, OUTPUTS, SEATS, SEQUENCES, TOKENS
from castiron.passes.keep import keep
from castiron.primitives import PAGE_TOKENS, Attention, Gather
from castiron.runtime.compile import schedule
from castiron.runtime.program import Program


def _inputs(ids: Sequence[int], start: int, stop: int) -> dict[str, Array]:
    """Of a step over these positions, with logits for all of them."""
    return {
        "token_ids": np.array(ids[start:stop]),
        "positions": np.arange(start, stop),
        "seats": np.zeros(stop - start, int),
        "page_table": np.arange(-(-stop // PAGE_TOKENS))[None],
        "first_rows": np.zeros(1, int),
        "output_rows": np.arange(stop - start),
    }


def _read(program: Program, name: str) -> Array:
    """At its largest, row-major, and with floats as f32."""
    placement = program.compiled.plan.buffers[name]
    if not (layout := placement.spec.layout):
        return formats.decode(program.read(name)).copy()
    *outer, rows, columns = placement.shape
    stored = program.read_bytes(name).view(placement.spec.dtype.item).reshape(*outer, -1)
    places = layout.position(np.arange(rows)[:, None], np.arange(columns), round_up(columns, layout.run))
    return formats.decode(stored.take(places, -1))


class Capturer:
    def __init__(self, program: Program) -> None:
        self._program, self.graph = program, keep(program.compiled.graph, ["logits"])
        self._layers = len(program.compiled.plan.layers)
        # No kernel ever holds a whole matrix of scores, so these come from the primitive's meaning.
        self._unfused = {
            name: node for node in self.graph.nodes if isinstance(node.op, Attention) for name in node.outputs[1:]
        }

    def is_computed(self, name: str) -> bool:
        """By the back end's kernels."""
        return name not in self._unfused

    def __call__(self, ids: Sequence[int], names: Collection[str], cuts: Sequence[int] = ()) -> dict[str, Array | None]:
        """A new step starts at each of `cuts`, beside where the model's own would."""
        present = [name for name in names if self._exists(name)]
        attentions = {self._unfused[name] for name in present if name in self._unfused}
        needed = [*filter(self.is_computed, present), *(name for node in attentions for name in node.inputs)]
        values = _inputs(ids, 0, len(ids))
        specs = self.graph.specs(set(needed) - values.keys())
        values |= {spec.name: self._weight(spec) for spec in specs if spec.role is Role.WEIGHT}
        if computed := [spec.name for spec in specs if spec.role is not Role.WEIGHT]:
            values |= self._run(ids, computed, cuts)
        for node in attentions:
            results = node.op.compute(*(values[name] for name in node.inputs))
            values.update(zip(node.outputs[1:], results[1:], strict=True))
        return {name: values.get(name) for name in names}

    def _exists(self, name: str) -> bool:
        if isinstance(name, str) and name in self.graph.buffers:
            return True
        prefix, _, short_name = str(name).rpartition(".")
        if short_name in LAYER_NAMES and prefix in (f"layers.{index}" for index in range(self._layers)):
            return False
        raise CastironError(
            f"There is no buffer {name!r:.60} on the way to the logits. "
            f"Names look like 'layers.0.attn_probs', and the layers are 0 to {self._layers - 1}."
        )

    def _beside(self, graph: Graph, sizes: Sizes) -> Program:
        own = self._program.compiled
        weights = {
            name: own.plan.buffers[name].spec for name, spec in graph.buffers.items() if spec.role is Role.WEIGHT
        }
        graph = Graph(graph.buffers | weights, graph.nodes)  # With the layouts that they were loaded in.
        return Program(schedule(graph, own.backend, {**own.bounds, **sizes}, lent=weights), self._program)

    def _weight(self, spec: BufferSpec) -> Array:
        name = self.graph.owner(spec.name)
        placement = self._program.compiled.plan.buffers[name]
        if not placement.spec.layout and spec.dtype.block == 1:
            return _read(self._program, name)
        graph, rows = Graph({name: self.graph.buffers[name]}), BufferSpec("rows", Role.INPUT, (TOKENS,), I32)
        graph.declare([rows])
        graph.apply(Gather(), (graph.buffers[name], rows), ["values"], role=Role.OUTPUT)
        program = self._beside(graph, {TOKENS: (count := placement.shape[0])})
        program.input("rows")[:] = np.arange(count)
        program.run({TOKENS: count})
        return _read(program, "values")

    def _run(self, ids: Sequence[int], names: list[str], cuts: Sequence[int]) -> dict[str, Array]:
        most = min(len(ids), self._program.compiled.bounds[TOKENS])
        sizes = {TOKENS: most, OUTPUTS: most, SEATS: 1, SEQUENCES: 1, CACHE_TOKENS: len(ids)}
        program = self._beside(graph := keep(self.graph, names), sizes)
        parts = {name: list[Array]() for name in names if graph.buffers[name].role is not Role.STATE}
        for start, stop in pairwise(sorted({*range(0, len(ids), most), *cuts, len(ids)})):
            for name, values in _inputs(ids, start, stop).items():
                if name in graph.buffers:
                    program.input(name).reshape(-1)[: values.size] = values.ravel()
            if graph.nodes:
                program.run({TOKENS: stop - start, OUTPUTS: stop - start})
            for name, found in parts.items():
                found.append(_read(program, name)[: stop - start])
        state = {name: _read(program, name) for name in names if name not in parts}
        caches = {name: each[:, : len(ids)] for name, each in state.items() if each.ndim == 3}
        return {name: np.concatenate(found) for name, found in parts.items()} | state | caches
