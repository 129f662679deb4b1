"""`ops.mlp` against its definition. Each set of options is compiled anew, so a case combines many."""

import re
from functools import partial

import judges
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from judges import (
    BF16,
    CANARY,
    F16,
    F32,
    REAL_GPU,
    SEED,
    assert_near,
    check,
    laid_out,
    layers,
    moved,
    on,
    only_canaries_around,
    padded,
    sliced,
    spread,
    transposed,
    widened,
)

from castiron import CastironError, ops

device = judges.device

EVERY_EXTRA = "bias1 bias2 scale1 scale2 gate gate_bias gate2 gate2_bias residual1 residual"
NARROW, WIDE = (33, 70, 19), (300, 520, 270)  # Only a narrow one can keep its hidden matrix out of memory.

CASES = {
    "narrow, defaults": layers(300, 64, 64, 64, BF16),
    "narrow, everything": layers((3, 23), *NARROW, F32, EVERY_EXTRA)
    | dict(activation="silu", epilogue2="sigmoid", dropout1=0.2, dropout2=0.4, seed=SEED, offset=2**32 - 1),
    "narrow, slices, numbers for scales": laid_out(
        layers(131, 17, 129, 45, F16, "bias1 bias2 residual"),
        a=sliced,
        w=sliced,
        v=sliced,
        bias1=spread,
        residual=sliced,
    )
    | dict(activation="relu", scale1=0.5, scale2=-3),
    "narrow, transposes, f32 beside bf16": laid_out(
        layers(70, 128, 200, 256, BF16, "bias1 bias2 scale2 residual", F32), a=transposed, w=transposed, v=transposed
    )
    | dict(activation="gelu", dropout1=0.1, seed=torch.tensor(-1), offset=torch.tensor([7])),
    "narrow, padded, gated, residuals that broadcast": laid_out(
        layers((2, 25), 40, 100, 24, F16, "gate"), a=padded, w=padded, v=padded, gate=padded
    )
    | dict(activation="sigmoid", residual1=torch.randn(2, 1, 100).half(), residual=torch.randn(25, 1).half()),
    "a vector, one hidden unit, no activation": layers((), 5, 1, 3, F32, "bias1") | dict(activation=None),
    "weights with leading axes": laid_out(layers((2, 1, 9), 12, 20, 7, F32, "bias1 bias2"), a=spread)
    | dict(w=torch.randn(3, 12, 20) / 4, v=torch.randn(2, 3, 20, 7) / 4, activation="relu", epilogue1="tanh"),
    "wide, slices, dropout": laid_out(
        layers(37, *WIDE, F32, "bias1 bias2 scale1 residual"), a=sliced, w=sliced, v=padded, residual=transposed
    )
    | dict(dropout1=0.3, dropout2=0.1, seed=5),
    "wide, gated, as Linear keeps them": laid_out(
        layers((2, 35), *WIDE, BF16, "gate"), w=transposed, v=transposed, gate=transposed
    )
    | dict(activation="silu"),
    "wide, three rows, functions, second gate": layers(3, 264, 96, 320, F16, "gate2 gate2_bias residual1", F32)
    | dict(activation=lambda x: x.relu() ** 2, epilogue2=lambda x: 3 * torch.tanh(x / 3)),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, device):
    check(ops.mlp, judges.mlp, CASES[case], device)


@on("cpu", REAL_GPU)
@pytest.mark.parametrize("shape", [(5003, 128, 512, 128), (1100, 768, 1100, 520)], ids=["narrow", "wide"])
def test_many_rows(shape, device):
    check(ops.mlp, judges.mlp, layers(*shape, BF16, "bias1 bias2"), device)


@on(REAL_GPU)
def test_more_than_two_to_the_31_elements(device):
    rows, arguments = 2**25 + 40, layers(40, 64, 64, 64, BF16)
    a = torch.zeros(rows, 64, dtype=BF16, device=device)
    a[-40:] = arguments["a"]
    got = ops.mlp(**moved(arguments, device) | dict(a=a, dropout2=0.5, seed=SEED))
    want = judges.dropout(judges.mlp(**widened(arguments)), 0.5, SEED, 1, first_row=rows - 40)
    assert_near(got[-40:], want, 0.01)
    assert not got[:-40].any()


@on("cpu", "cuda")
@pytest.mark.parametrize("frozen", [("w", "v", "bias1"), ("a", "w", "residual")], ids="+".join)
def test_some_gradients_of_a_sum(frozen, device):
    check(ops.mlp, judges.mlp, layers(21, *NARROW, F32, "bias1 residual"), device, frozen=frozen, summed=True)


@on("cpu", "cuda")
@pytest.mark.parametrize("rows", [0, (2, 0)], ids=str)
def test_no_rows_give_gradients_of_zero(rows, device):
    check(ops.mlp, judges.mlp, layers(rows, *NARROW, F32, "bias1 residual"), device)


@on("cpu", "cuda")
@pytest.mark.parametrize(
    ("widths", "layout"), [(NARROW, sliced), (NARROW, padded), (WIDE, sliced)], ids=["narrow", "aligned", "wide"]
)
def test_outputs_are_written_where_they_lie(widths, layout, device):
    arguments = layers(21, *widths, F32, "bias1 residual1") | dict(dropout1=0.2, seed=1)
    hidden, out = (layout(torch.full((21, width), torch.nan, device=device), CANARY) for width in widths[1:])
    assert ops.mlp(**moved(arguments, device), out=out, hidden_out=hidden) is out
    for got, want in zip((hidden, out), judges.hidden_and_result(**widened(arguments)), strict=True):
        assert_near(got, want)
        assert only_canaries_around(got)


OVERLAPS = {  # `a` is the first 300 of the parent's rows.
    "out is a and the residual": lambda parent, w: dict(out=parent[:300]),
    "out is a, some rows on": lambda parent, w: dict(out=parent[7:]),
    "hidden_out is a, out is transposed": lambda parent, w: dict(hidden_out=parent[:300], out=transposed(parent[7:])),
    "out holds w": lambda parent, w: dict(out=(out := torch.cat([w, parent[40:300]])), w=out[:40]),
}


@on("cpu", "cuda")
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_outputs_may_overlap_the_inputs(overlap, device):
    parent, w, v = layers(307, 40, 40, 40).values()
    want = judges.mlp(**widened(dict(a=parent[:300], w=w, v=v, residual=parent[:300])))
    parent, w, v = moved((parent, w, v), device)
    assert_near(ops.mlp(**dict(a=parent[:300], w=w, v=v, residual=parent[:300]) | OVERLAPS[overlap](parent, w)), want)


FUNCTIONS = re.findall(r"\w+", re.search(r"^`abs`.*?\n\n", (judges.DOCS / "ops.md").read_text(), re.M | re.S)[0])
USES = {  # Of the functions that cannot be given just any x.
    **dict.fromkeys(["log", "log1p", "reciprocal", "rsqrt", "sqrt"], lambda f, x: f(x * x + 0.5)),
    **dict.fromkeys(["clamp", "clip"], lambda f, x: f(x, -0.5, 0.75)),
    **dict.fromkeys(["maximum", "minimum"], lambda f, x: f(x, x * x - 1)),
    "leaky_relu": lambda f, x: f(x, 0.2),
    "pow": lambda f, x: f(x * x + 0.5, 0.7),
    "sign": lambda f, x: f(x) * x,
    "where": lambda f, x: f(x > 0.25, x * x, -x),
}
SMALL = layers(21, 8, 24, 8)


def spellings(name):
    """PyTorch's comes first."""
    functions = [getattr(module, name) for module in (torch, F, np) if hasattr(module, name)]
    if name == "where":
        functions.append(lambda condition, x, other: x.where(condition, other))
    else:
        functions.append(lambda x, *others: getattr(x, name)(*others))
    return [partial(USES.get(name, lambda f, x: f(x)), function) for function in functions]


@on("reference")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_spelling_of_a_function(name, device):
    for spelling in spellings(name):
        check(partial(ops.mlp, epilogue1=spelling), partial(judges.mlp, epilogue1=spellings(name)[0]), SMALL, device)


def test_every_function_compiles(device):
    def mean_of(names):
        return lambda x: sum(spellings(name)[0](x) for name in names) / len(names)

    check(
        ops.mlp, judges.mlp, SMALL | dict(epilogue1=mean_of(FUNCTIONS[::2]), epilogue2=mean_of(FUNCTIONS[1::2])), device
    )


@on("cpu", "cuda")
def test_operators(device):
    def arithmetic(x):
        return (1 - x) * (2 + x) / 3 + 2 / (x**2 + 1) - (-x) ** 3 / 9 + 2**x + (abs(x) + 1) ** -1.5

    def logic(x):
        return torch.where((x > -1) & ~(x >= 0.5) | (x < -2), x, 0.25) + (x <= 0) * x + (x != 9) * x + (x == 9) * x

    check(ops.mlp, judges.mlp, SMALL | dict(epilogue1=arithmetic, epilogue2=logic), device)


@on("cpu", REAL_GPU)
def test_functions_hold_far_from_zero(device):
    def saturating(x):
        return F.softplus(x) + F.mish(x) + F.elu(x) + F.silu(x) + F.gelu(x) + x.tanh() + x.sigmoid()

    arguments = dict(a=torch.linspace(-300, 300, 168).view(21, 8), w=torch.eye(8), v=torch.eye(8))
    check(ops.mlp, judges.mlp, arguments | dict(activation=saturating), device)


def test_a_function_is_followed_when_what_it_captured_changes():
    def leaky(x):
        return torch.where(x > 0, x, slope * x)

    for slope in (0.1, 0.5, 0.1):  # noqa: B007
        assert_near(ops.mlp(**SMALL, activation=leaky), judges.mlp(**widened(SMALL), activation=leaky))


def endless(x):
    for _ in range(2000):
        x = x * x + 0.1
    return x


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x > 0 else 0, "where"),
        (lambda x: x * np.ones(24, np.float32), "array|tensor"),
        (lambda x: torch.ones(24) * x, "array|tensor"),
        (lambda x: np.arctan(x), "arctan"),
        (lambda x: torch.softmax(x, -1), "softmax"),
        (lambda x: None, "epilogue1|None"),
        (endless, "1,000"),
    ],
    ids=["branch", "array", "tensor", "unknown", "not element-wise", "no result", "too long"],
)
def test_a_function_that_cannot_be_compiled_is_refused(function, advice):
    with pytest.raises(CastironError, match=f"(?i){advice}"):
        ops.mlp(**SMALL, epilogue1=function)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("a", {name: each.double() for name, each in SMALL.items()}),
        ("a", dict(a=torch.tensor(1.0))),
        ("w", dict(w=torch.zeros(9, 24))),
        ("w", dict(w=torch.zeros(8, 24, dtype=BF16))),
        ("w", dict(w=torch.zeros(8, 24, device="meta"))),
        ("w", dict(w=np.zeros((8, 24), np.float32))),
        ("w", dict(a=torch.zeros(2, 21, 8), w=torch.zeros(3, 8, 24))),
        ("v", dict(v=torch.zeros(25, 8))),
        ("v", dict(v=None)),
        *((name, {name: torch.zeros(5)}) for name in ["bias1", "bias2", "scale1", "scale2", "residual1", "residual"]),
        *((name, {name: torch.zeros(5, 5)}) for name in ["gate", "gate2", "out", "hidden_out"]),
        ("gate_bias", dict(gate_bias=torch.zeros(24))),
        ("gate2_bias", dict(gate2=torch.zeros(24, 8), gate2_bias=torch.zeros(24))),
        ("out", dict(out=torch.zeros(21, 8, dtype=torch.int32))),
        ("out", dict(out=torch.zeros(8).expand(21, 8))),
        ("activation", dict(activation="swish")),
        ("epilogue2", dict(epilogue2=3)),
        ("dropout1", dict(dropout1=-0.1)),
        ("dropout2", dict(dropout2=float("nan"))),
    ],
)
def test_a_mistake_is_named(name, mistake):
    with pytest.raises(CastironError, match=rf"\b{name}\b"):
        ops.mlp(**SMALL | mistake)
