"""The fused operations as the manual defines them, in plain PyTorch, and the means to hold ours to them."""

import functools
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import HAS_GPU

from castiron.backends.cpu.backend import CpuBackend
from castiron.backends.cpu.isa import ISAS, host_target
from castiron.backends.reference import ReferenceBackend
from castiron.runtime.devices import open_backend

DOCS = Path(__file__).parents[1] / "docs"
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SEED = 0xFEDC_BA98_7654_3210
CANARY = 77

_STAND_INS = {
    "generic": lambda: CpuBackend(host_target()._replace(isa=ISAS["generic"]), 3),
    "reference": ReferenceBackend,
    **({} if HAS_GPU else {"cuda": functools.cache(lambda: open_backend("cuda", 1))}),
}
REAL_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "generic", "reference", "cuda"])
def device(request, monkeypatch):
    """Where to put tensors. A back end that PyTorch has no device for is given those of the CPU."""
    from castiron.ops import calls

    if request.param not in _STAND_INS:
        yield request.param
        return
    backend = _STAND_INS[request.param]()
    monkeypatch.setattr(calls, "backend_for", lambda device, threads: backend)
    calls.forget()
    yield "cpu"
    calls.forget()


def on(*devices):
    return pytest.mark.parametrize("device", devices, indirect=True)


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def _manuals_mask(edits):
    (lines,) = python_blocks("dropout.md")
    for old, new in edits.items():
        assert lines.count(old) == 1
        lines = lines.replace(old, new)
    exec(lines, defined := {})
    return defined["dropout_mask"]


dropout_mask = _manuals_mask({})
# The same lines, stopped before the comparison, and able to skip the rows of a mask that is too large for them.
random_values = functools.lru_cache(16)(
    _manuals_mask(
        {
            "p, seed, offset)": "seed, offset, first_row=0)",
            "call, row,": "call, row + first_row,",
            " < round((1 - p) * 65536)": "",
        }
    )
)


def _values_for(shape, seed, offset, first_row=0):
    return torch.tensor(random_values(shape, int(seed) % 2**64, int(offset) % 2**64, first_row).astype(np.int32))


def dropout(x, p, seed, offset=0, first_row=0):
    if not p or not x.numel():
        return x
    threshold = round((1 - p) * 65536)
    return (x * (65536 / max(threshold, 1))).where(_values_for(x.shape, seed, offset, first_row) < threshold, 0)


_ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def _layer(x, weight, scale, bias, activation, gate, gate_bias):
    function = _ACTIVATIONS.get(activation, activation)
    linear = x @ weight * scale + bias
    return function(linear) if gate is None else function(x @ gate + gate_bias) * linear


def hidden_and_result(
    a, w, v, bias1=0, bias2=0, activation="gelu_tanh", gate=None, residual=None, epilogue1=None, epilogue2=None,
    scale1=1, scale2=1, gate_bias=0, gate2=None, gate2_bias=0, residual1=0, dropout1=0, dropout2=0, seed=0, offset=0,
):  # fmt: skip
    hidden = _layer(a, w, scale1, bias1, epilogue1 or activation, gate, gate_bias)
    hidden = (dropout(hidden, dropout1, seed, offset) + residual1).to(a.dtype)
    result = dropout(_layer(hidden, v, scale2, bias2, epilogue2, gate2, gate2_bias), dropout2, seed, offset + 1)
    return hidden, result.to(a.dtype) if residual is None else (result + residual).to(residual.dtype)


def mlp(**arguments):
    return hidden_and_result(**arguments)[1]


def _attend(q, k, v, seed, offset, causal=False, window=None, mask=None, scale=None, dropout_p=0, alibi_slopes=None):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)  # How far each key is behind each query.
    reach = (window - 1, window - 1) if isinstance(window, int) else window or (None, None)
    before, after = (torch.inf if each is None else each for each in reach)
    seen = (behind <= before) & (-behind <= (0 if causal else after))

    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * behind.abs()
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    scores = scores.where(seen, -torch.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)  # Or their gradients would be NaN.
    weights = dropout(scores.softmax(-1).masked_fill(blind, 0), dropout_p, seed, offset)
    lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)
    return weights.to(v.dtype) @ v, lse.to(torch.promote_types(q.dtype, F32))


def attention(q, k, v, seed=0, offset=0, seq_starts=(0,), return_lse=False, return_randvals=False, **options):
    pair = seq_starts if np.ndim(seq_starts[0]) else (seq_starts, seq_starts)
    spans = (
        [slice(*ends) for ends in pairwise([*map(int, starts), x.shape[2]])]
        for starts, x in zip(pair, (q, k), strict=True)
    )
    parts, values = [], torch.zeros(*q.shape[:3], k.shape[2], dtype=torch.int32)
    for index, (queries, keys) in enumerate(zip(*spans, strict=True)):
        parts.append(_attend(q[:, :, queries], k[:, :, keys], v[:, :, keys], seed, offset + index, **options))
        if return_randvals and (block := values[:, :, queries, keys]).numel():
            block.copy_(_values_for(block.shape, seed, offset + index))
    mixed, lse = (torch.cat(each, 2) for each in zip(*parts, strict=True))
    extras = [lse] * return_lse + [values.to(torch.uint16)] * return_randvals
    return (mixed, *extras) if extras else mixed


def sliced(x, fill=torch.nan):
    """Within a larger parent, with an odd pitch and an unaligned start."""
    columns = x.shape[-1]
    parent = F.pad(torch.atleast_2d(x), (2, 1 + columns % 2, 1, 1), value=fill)
    return parent[..., 1:-1, 2 : 2 + columns].view(x.shape)


def padded(x, fill=torch.nan):
    """Within a larger parent, but aligned, as the fastest loads and stores need."""
    rows, columns = x.shape[-2:]
    return F.pad(x, (0, 16 + -columns % 16, 0, 8), value=fill)[..., :rows, :columns]


def spread(x, fill=torch.nan):
    """No axis has a stride of 1."""
    return torch.stack([x, torch.full_like(x, fill)], -1)[..., 0]


def transposed(x):
    return x.mT.contiguous().mT


def laid_out(arguments, **layouts):
    return arguments | {name: layout(arguments[name]) for name, layout in layouts.items()}


def only_canaries_around(view):
    return bool((view.fill_(CANARY)._base == CANARY).all())


def moved(value, device):
    """Copies tensors with their strides, and with whatever lies around them."""
    if isinstance(value, dict):
        return {name: moved(each, device) for name, each in value.items()}
    if isinstance(value, tuple):
        return tuple(moved(each, device) for each in value)
    if not torch.is_tensor(value):
        return value
    storage = value.new_empty(0).set_(value.untyped_storage()).to(device, copy=True)
    return storage.as_strided(value.shape, value.stride(), value.storage_offset()).detach()


def _is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def widened(arguments):
    return {name: each.double() if _is_float(each) else each for name, each in arguments.items()}


def outcome(function, arguments, device="cpu", frozen=(), summed=False):
    """The results and the gradients, by name. `summed` gives the backward pass a gradient whose strides are zero."""
    arguments = moved(arguments, device)
    leaves = {
        name: each.requires_grad_()
        for name, each in arguments.items()
        if _is_float(each) and name not in (*frozen, "alibi_slopes")
    }
    results = function(**arguments)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    loss = 0
    for result in filter(_is_float, results):
        weights = torch.randn(result.shape, generator=generator).to(BF16)  # So that every dtype is given the same.
        loss = loss + (result if summed else result * weights.to(result)).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    named = {f"result {index}": each for index, each in enumerate(results)}
    named |= {f"gradient of {name}": each for name, each in zip(leaves, gradients, strict=True)}
    return {name: each.detach().cpu() for name, each in named.items()}


def distance(got, want):
    """Equal infinities are no distance apart."""
    got, want = got.detach().cpu().double(), want.cpu()
    return (got - want).where(got != want, 0).norm().item()


def assert_near(got, want, tolerance=1e-5, allowance=0, name="the result"):
    assert got.shape == want.shape, f"{name} has the shape {got.shape}, not {want.shape}"
    error, size = distance(got, want), want.nan_to_num(0, 0, 0).norm().item()
    limit = tolerance * size + allowance
    assert error <= limit, f"{name}, of norm {size:.3g}, is off by {error:.3g}, where {limit:.3g} is allowed"


def check(operation, judge, arguments, device, **how):
    """Against the judge in f64. With 16 bits, ours may err half as much again as the judge does in that dtype."""
    got = outcome(operation, arguments, device, **how)
    exact, rounded = (outcome(judge, each, **how) for each in (widened(arguments), arguments))
    dtype = next(iter(arguments.values())).dtype
    assert got.keys() == exact.keys(), f"there are {list(got)}, not {list(exact)}"
    for name, want in exact.items():
        assert got[name].dtype == rounded[name].dtype, f"{name} is {got[name].dtype}, not {rounded[name].dtype}"
        if not want.is_floating_point():
            np.testing.assert_array_equal(got[name], want, name, strict=True)
        elif dtype == F32:
            assert_near(got[name], want, name=name)
        else:
            assert_near(got[name], want, torch.finfo(dtype).eps / 4, 1.5 * distance(rounded[name], want), name)


def differing(first, second):
    """The names of the tensors whose bits are not the same."""
    return [name for name in first if not torch.equal(first[name], second[name])]


def layers(rows, inner, hidden, outer, dtype=F32, extras="", extras_dtype=None):
    """Random arguments of `mlp`, with the optional ones that `extras` names. `rows` may be several axes."""
    rows = rows if isinstance(rows, tuple) else (rows,)
    torch.manual_seed(hidden)
    matrices = dict(a=(*rows, inner), w=(inner, hidden), v=(hidden, outer), gate=(inner, hidden), gate2=(hidden, outer))
    others = dict.fromkeys(["bias1", "scale1", "gate_bias"], (hidden,)) | dict(residual1=(*rows, hidden))
    others |= dict.fromkeys(["bias2", "scale2", "gate2_bias"], (outer,)) | dict(residual=(*rows, outer))

    def draw(name):
        if name in others:
            return torch.randn(others[name]).to(extras_dtype or dtype)
        return (torch.randn(matrices[name]) / (1 if name == "a" else matrices[name][0] ** 0.5)).to(dtype)

    return {name: draw(name) for name in ["a", "w", "v", *extras.split()]}


def qkv(batch, heads, queries, keys, head_dim, dtype=F32, key_heads=None):
    torch.manual_seed(keys)
    q, k, v = (torch.randn(batch, *axes, head_dim) for axes in [(heads, queries), *[(key_heads or heads, keys)] * 2])
    return dict(q=q.to(dtype), k=k.to(dtype), v=v.to(dtype))
