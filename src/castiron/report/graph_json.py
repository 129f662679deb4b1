"""A compiled graph as versioned JSON, which loads and compiles again. docs/plan.md describes the format."""

import dataclasses
import functools
import json
import typing
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from castiron import primitives
from castiron.checkpoints import read_json
from castiron.checkpoints.writing import replace_files
from castiron.errors import CastironError, user_path
from castiron.formats import WEIGHT_DTYPES
from castiron.generate.model import Model
from castiron.ir.buffers import BufferSpec
from castiron.ir.dims import Dim
from castiron.ir.dtypes import INTEGERS, DType
from castiron.ir.formula import NUMPY, Formula
from castiron.ir.graph import Graph, GraphError, Node, Primitive
from castiron.models.buffers import LAYER_NAMES
from castiron.passes.plan import Plan
from castiron.report.plan import as_json
from castiron.runtime.compile import Compiled, schedule
from castiron.runtime.devices import backend_for_planning
from castiron.runtime.files import Location
from castiron.train import Trainer

FORMAT, VERSION = "castiron-graph", 1
MOST_BYTES = 256 << 20

_DTYPES = WEIGHT_DTYPES | {each.name: each for each in INTEGERS}
_PRIMITIVES = {
    name.lower(): each
    for name, each in vars(primitives).items()
    if isinstance(each, type) and issubclass(each, Primitive)
}
_SETTLED = ("condition", "borrowed")  # Fields of a spec that mean nothing once a model's graph is made.


@functools.cache
def _fields(record: Any) -> dict[str, Any]:
    """Of a dataclass or a named tuple, with their types."""
    names = [each.name for each in dataclasses.fields(record)] if dataclasses.is_dataclass(record) else record._fields
    return {
        name: kind for name, kind in typing.get_type_hints(record).items() if name in names and name not in _SETTLED
    }


class _Writer:
    def __init__(self) -> None:
        self.formulas: dict[Formula, int] = {}

    def __call__(self, value: Any) -> Any:
        match value:
            case Dim(symbol, operands):
                return [symbol, *map(self, operands)] if operands else symbol
            case DType(name):
                return name
            case Formula():
                return self.formulas.setdefault(value, len(self.formulas))
        if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
            kind = {"kind": type(value).__name__.lower()} if isinstance(value, Primitive) else {}
            return kind | {name: self(getattr(value, name)) for name in _fields(type(value))}  # type: ignore[arg-type]
        return list(map(self, value)) if isinstance(value, tuple) else value


class _Reader:
    """Builds a value of a given type from JSON data, and raises if it has another."""

    def __init__(self, formulas: list[dict[str, Any]]) -> None:
        self._formulas = dict(enumerate(map(self._formula, formulas)))

    def __call__(self, kind: Any, data: Any) -> Any:
        options = typing.get_args(kind)
        if isinstance(kind, UnionType):  # Plain values tell which they are, and anything else is the first.
            return data if type(data) in options else self(options[0], data)
        if typing.get_origin(kind) is tuple:
            return tuple(self(options[0], each) for each in self(list, data))
        if kind is Dim:
            return self._dim(data)
        if kind in (DType, Formula):
            return _DTYPES[data] if kind is DType else self._formulas[data]
        if issubclass(kind, Enum):
            return kind(data)
        if kind in (int, float, bool, str, list, NoneType):
            if type(data) is not kind and (kind, type(data)) != (float, int):
                raise TypeError(f"{data!r:.40} is no {kind.__name__}")
            return data
        record = _PRIMITIVES[data["kind"]] if kind is Primitive else kind
        return record(**{name: self(_fields(record)[name], each) for name, each in data.items() if name != "kind"})

    def _dim(self, data: Any) -> Dim:
        match data:
            case str():
                return Dim(data)
            case ["*" | "+" | "//" as symbol, left, right]:
                return Dim(symbol, (self(Dim | int, left), self(Dim | int, right)))
        raise TypeError(f"{data!r:.40} is no size")

    def _formula(self, data: dict[str, Any]) -> Formula:
        arity, steps = self(int, data["arity"]), tuple(map(tuple, data["steps"]))
        for index, (operation, *operands) in enumerate(steps, arity):
            if operation == "constant":
                self(float, *operands)
            elif operation not in NUMPY or not all(0 <= self(int, each) < index for each in operands):
                raise ValueError(f"a formula has the step {[operation, *operands]!r:.60}")
        return Formula(self(str, data["name"]), arity, steps, self(tuple[int, ...], data["results"]))


def _is_graph(path: Path) -> bool:
    """Or empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not (start := file.read(64)) or b"".join(start.split()).startswith(b'{"format":"%s"' % FORMAT.encode())


def write_graph(compiled: Compiled, location: Location) -> None:
    if (path := user_path(location)).exists() and not _is_graph(path):
        raise CastironError(f"{path} exists, and is not a graph. Give another name.")
    writer, graph = _Writer(), compiled.graph
    document = {
        "format": FORMAT,
        "version": VERSION,
        "target": compiled.backend.kind,
        "guard": compiled.guarded,
        "bindings": {dim.symbol: size for dim, size in compiled.bounds.items()},
        "specs": list(map(writer, graph.buffers.values())),
        "nodes": list(map(writer, graph.nodes)),
        "formulas": list(map(dataclasses.asdict, writer.formulas)),
        "plan": as_json(compiled.plan),
    }
    replace_files({path: [json.dumps(document, allow_nan=False).encode()]})


def read_graph(location: Location) -> Compiled:
    """Compiles it as far as its plan, for the target that it was written for."""
    path = user_path(location)
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise CastironError(f"{path} is larger than {MOST_BYTES >> 20} MiB, the most that a graph may take.")
    document = read_json(path)
    if document.get("format") != FORMAT:
        raise CastironError(f"{path} is not a Castiron graph. For a model, give its folder.")
    if (version := document.get("version")) != VERSION:
        raise CastironError(
            f"{path} is a graph of version {version!r:.20}, and this reads {VERSION}. Upgrade Castiron."
        )
    try:
        read, graph = _Reader(document["formulas"]), Graph()
        graph.declare(read(tuple[BufferSpec, ...], document["specs"]))
        graph.nodes += read(tuple[Node, ...], document["nodes"])
        bounds = {Dim(name): read(int, size) for name, size in document["bindings"].items()}
        backend = backend_for_planning(read(str, document["target"]))
        compiled = schedule(graph, backend, bounds, guard=read(bool, document["guard"]), layer_names=LAYER_NAMES)
        if min(size for each in compiled.plan.buffers.values() for size in each.shape) < 0 or not compiled.plan.layers:
            raise ValueError("it has a negative size, or no layer")
    except CastironError:
        raise
    except Exception as error:  # The passes trust their graph, and can fail on a damaged one in any way.
        cause = error if isinstance(error, GraphError | ValueError | TypeError) else repr(error)
        raise CastironError(f"{path} is not a valid graph: {cause!s:.300}. Write it again.") from error
    return compiled


def save_graph(model: Model | Trainer, path: Location) -> None:
    """Write a model's or a trainer's specs, nodes, sizes and plan as JSON."""
    write_graph(model.program.compiled, path)


def load_graph(path: Location) -> Plan:
    """Compile a saved graph again, and give its plan."""
    return read_graph(path).plan
