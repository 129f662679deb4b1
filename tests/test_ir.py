from types import SimpleNamespace

import numpy as np
import pytest
import torch

from castiron.backends.reference import ReferenceBackend
from castiron.formats import WEIGHT_DTYPES
from castiron.ir import formula, functions
from castiron.ir.buffers import BufferSpec, Mode, Panels, Role, Scope, instantiate
from castiron.ir.derivative import derivative
from castiron.ir.dims import Dim, substitute, symbols
from castiron.ir.dtypes import BF16, F32, I32
from castiron.ir.formula import NUMPY, trace
from castiron.ir.graph import Graph, GraphError, Node
from castiron.ir.philox import philox
from castiron.ir.verify import verify
from castiron.models.buffers import generating
from castiron.primitives import Map, Matmul
from castiron.runtime.compile import compile

ROWS, WIDTH = Dim("rows"), Dim("width")
RELU = Map(trace(functions.relu, 1))


def test_dims_multiply_divide_and_align():
    extent = (ROWS * WIDTH // 3).aligned(16)
    assert substitute(extent, {ROWS: 10, WIDTH: 5}) == 16
    assert substitute(extent, {ROWS: 10, WIDTH: 6}) == 32
    assert symbols(substitute(extent, {WIDTH: 6})) == [ROWS]


def test_shape_dtype_and_layout_decide_the_size():
    spec = BufferSpec("w", Role.WEIGHT, (ROWS, 64))
    assert spec.nbytes({ROWS: 10}) == 2560
    assert spec._replace(dtype=BF16).nbytes({ROWS: 10}) == 1280
    assert spec._replace(dtype=WEIGHT_DTYPES["q8_0"]).nbytes({ROWS: 10}) == 680
    assert spec._replace(layout=Panels(32, 1)).nbytes({ROWS: 10}) == 32 * 64 * 4


def test_panels_place_every_value_once():
    rows, columns = np.mgrid[:8, :6]
    positions = Panels(4, 2).position(rows, columns, 6)
    assert sorted(positions.ravel()) == list(range(48))
    assert positions[:2, :3].tolist() == [[0, 1, 8], [2, 3, 10]]


def test_scope_makes_one_buffer_for_each_layer_and_aliases_follow():
    specs = [
        BufferSpec("table", Role.WEIGHT, (WIDTH,)),
        BufferSpec("gain", Role.WEIGHT, (WIDTH,), scope=Scope.LAYER),
        BufferSpec("twin", Role.WEIGHT, (WIDTH,), scope=Scope.LAYER, alias_of="gain"),
        BufferSpec("shared", Role.WEIGHT, (WIDTH,), scope=Scope.LAYER, alias_of="table"),
    ]
    made = {spec.name: spec for spec in instantiate(specs, None, Mode.GENERATE, {WIDTH: 4}, layers=2)}
    assert len(made) == 7
    assert (made["layers.1.gain"].layer, made["layers.1.gain"].shape, made["table"].layer) == (1, (4,), None)
    assert (made["layers.1.twin"].alias_of, made["layers.1.shared"].alias_of) == ("layers.1.gain", "table")


def test_conditions_see_the_config_and_the_mode():
    specs = [
        BufferSpec("cache", Role.STATE, (1,), condition=generating),
        BufferSpec("turns", Role.WEIGHT, (1,), condition=lambda config, mode: config.rope),
    ]

    def names(rope, mode):
        return [spec.name for spec in instantiate(specs, SimpleNamespace(rope=rope), mode, {}, 1)]

    assert names(True, Mode.GENERATE) == ["cache", "turns"]
    assert names(True, Mode.TRAIN) == ["turns"]
    assert names(False, Mode.GENERATE) == ["cache"]


def chain(role=Role.ACTIVATION):
    graph = Graph()
    graph.declare([BufferSpec("x", Role.INPUT, (ROWS, 32)), BufferSpec("w", Role.WEIGHT, (32, 32))])
    (y,) = graph.apply(Matmul(), graph.buffers.values(), ["y"], role=role)
    graph.apply(RELU, [y], ["z"], role=Role.OUTPUT)
    return graph


def test_role_decides_whether_and_where_a_buffer_has_bytes():
    def plan(role):
        return compile(chain(role), ReferenceBackend(), {ROWS: 4}).plan

    assert plan(Role.ACTIVATION).buffers["y"].offset is None
    assert plan(Role.OUTPUT).buffers["y"].offset in plan(Role.OUTPUT).regions["outputs"]
    assert plan(Role.GRAD).buffers["y"].offset in plan(Role.GRAD).regions["gradients"]
    assert plan(Role.OUTPUT).buffers["w"].offset == 0


def test_an_alias_shares_its_targets_bytes():
    graph = chain()
    graph.declare([graph.buffers["w"]._replace(name="tied", alias_of="w")])
    plan = compile(graph, ReferenceBackend(), {ROWS: 4}).plan
    assert plan.buffers["tied"].offset == plan.buffers["w"].offset
    assert plan.total_bytes == compile(chain(), ReferenceBackend(), {ROWS: 4}).plan.total_bytes


def respec(name, **changes):
    return lambda graph: graph.buffers.update({name: graph.buffers[name]._replace(**changes)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.nodes.reverse(), "reads y before it is written"),
        (lambda graph: graph.nodes.append(Node(RELU, ("y",), ("z",))), "written twice"),
        (lambda graph: graph.nodes.pop(), "nothing writes the output"),
        (lambda graph: graph.declare([graph.buffers["x"]]), "declared twice"),
        (respec("w", shape=(32, 16)), "equal depths"),
        (respec("z", dtype=I32), "relu gives"),
        (respec("w", alias_of="x"), "an alias must match"),
        (respec("w", alias_of="nothing"), "has no target"),
        (respec("w", alias_of="w"), "circle"),
        (respec("w", shape=(32, 33), dtype=WEIGHT_DTYPES["q8_0"]), "whole blocks"),
    ],
)
def test_the_verifier_names_the_broken_rule(damage, message):
    graph = chain()
    verify(graph)
    with pytest.raises(GraphError, match=message):
        damage(graph)
        verify(graph)


@pytest.mark.parametrize(
    ("function", "judge"),
    [
        (functions.relu, torch.relu),
        (functions.silu, torch.nn.functional.silu),
        (functions.gelu, torch.nn.functional.gelu),
        (functions.gelu_tanh, lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
    ],
)
def test_activations_match_pytorch(function, judge):
    x = np.linspace(-30, 30, 1001, dtype=np.float32)[None]
    (got,) = Map(trace(function, 1)).compute(x)
    assert got.dtype == F32.item
    np.testing.assert_allclose(got, judge(torch.tensor(x)), rtol=1e-6, atol=2e-6)


def every_operation(x, y):
    return formula.maximum(abs(x) / y, formula.exp(-x)) + formula.where(x < y, formula.sqrt(y * y + 1), x - y)


@pytest.mark.parametrize(
    ("function", "judge"),
    [
        (functions.gated(functions.relu), lambda x, y: torch.relu(x) * y),
        (functions.gated(functions.silu), lambda x, y: torch.nn.functional.silu(x) * y),
        (functions.gated(functions.gelu), lambda x, y: torch.nn.functional.gelu(x) * y),
        (functions.gated(functions.gelu_tanh), lambda x, y: torch.nn.functional.gelu(x, approximate="tanh") * y),
        (
            every_operation,
            lambda x, y: torch.maximum(x.abs() / y, (-x).exp()) + torch.where(x < y, (y * y + 1).sqrt(), x - y),
        ),
    ],
)
def test_derivatives_match_pytorch(function, judge):
    inputs = np.random.default_rng(0).standard_normal((3, 1, 500), np.float32) * 8
    tensors = [torch.tensor(each, requires_grad=True) for each in inputs[:2]]
    judge(*tensors).backward(torch.tensor(inputs[2]))
    for index, tensor in enumerate(tensors):
        gradient, used = derivative(trace(function, 2), index)
        np.testing.assert_allclose(Map(gradient).compute(*inputs[used])[0], tensor.grad, rtol=1e-4, atol=1e-3)


def test_a_derivative_takes_only_what_it_needs():
    assert derivative(trace(functions.add, 2), 0)[1] == [2]
    assert derivative(trace(functions.multiply, 2), 0)[1] == [1, 2]


def test_a_formula_cannot_branch_on_a_value():
    with pytest.raises(TypeError, match="where"):
        trace(lambda x: x if x > 0 else -x, 1)


@pytest.mark.parametrize(
    ("given", "expected"),
    [  # The known answers of Random123.
        ("0 0 0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 6, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox_gives_the_published_answers(given, expected):
    words = trace(philox, 6).evaluate(NUMPY, *np.array([[int(word, 16)] for word in given.split()], np.uint32))
    assert " ".join(f"{word[0]:08x}" for word in words) == expected
