"""The work that `benchmarks.ops` times: each case as Castiron does it, and as PyTorch does."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from castiron import ops

OURS = "Castiron"
PEERS = {"eager": "PyTorch", "compiled": "torch.compile", "flash": "FlashAttention-2", "cudnn": "cuDNN"}
OPERAND_KINDS = ("NumPy", "Tensor", "Tensor that requires grad")


class Side(NamedTuple):
    call: Callable[[], object]
    setting: Callable[[], AbstractContextManager[object]] = nullcontext  # Entered outside the timing.


class Case(NamedTuple):
    name: str
    sides: Callable[[str], dict[str, Side]]  # Makes the operands on a device.


class Section(NamedTuple):
    title: str
    peers: Sequence[str]
    cases: Sequence[Case]


def _random(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _call(function: Callable[..., Tensor], operands: Sequence[Tensor], gradient: Tensor | None) -> Callable[[], object]:
    """With the result's `gradient`, the backward pass too."""
    if gradient is None:
        return partial(function, *operands)
    leaves = [each.detach().requires_grad_() for each in operands]
    return lambda: torch.autograd.grad(function(*leaves), leaves, gradient)


def _name(*parts: str | float | None) -> str:
    return ", ".join(str(part) for part in parts if part)


def attention(
    shape: tuple[int, int, int, int],
    dropout: float = 0.0,
    backward: bool = False,
    causal: bool = True,
    key_heads: int | None = None,
    keys: int | None = None,
    window: int | None = None,
) -> Case:
    batch, heads, queries, head_dim = shape

    def sides(device: str) -> dict[str, Side]:
        key_shape = batch, key_heads or heads, keys or queries, head_dim
        operands = [_random(device, *each) for each in (shape, key_shape, key_shape)]
        gradient = _random(device, *shape) if backward else None
        band = torch.ones(queries, queries, dtype=torch.bool, device=device).tril().triu(1 - window) if window else None
        ours = partial(ops.attention, causal=causal, window=window, dropout_p=dropout)
        options = dict(attn_mask=band, dropout_p=dropout, is_causal=causal and not window, enable_gqa=bool(key_heads))
        theirs = _call(partial(F.scaled_dot_product_attention, **options), operands, gradient)
        return {
            OURS: Side(_call(ours, operands, gradient)),
            "eager": Side(theirs),
            "cudnn": Side(theirs, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)),
            # Through PyTorch it takes neither a window nor a mask.
            **({} if window else {"flash": Side(theirs, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION))}),
        }

    name = _name(
        f"{'Causal attention' if causal else 'Attention'} {'x'.join(map(str, shape))}",
        keys and f"{keys:,} keys",
        key_heads and f"{key_heads} key heads",
        window and f"window {window}",
        dropout and f"dropout {dropout}",
        "with backward" if backward else "forward",
    )
    return Case(name, sides)


def _gelu_mlp(a: Tensor, w: Tensor, v: Tensor) -> Tensor:
    return F.gelu(a @ w, approximate="tanh") @ v


def _gated_mlp(a: Tensor, up: Tensor, down: Tensor, gate: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(a, gate)) * F.linear(a, up), down)


def _our_gated_mlp(a: Tensor, up: Tensor, down: Tensor, gate: Tensor) -> Tensor:
    return ops.mlp(a, up.T, down.T, activation="silu", gate=gate.T)


def mlp(rows: int, inner: int, hidden: int, outer: int, backward: bool = False, gated: bool = False) -> Case:
    """A gated one has its weights as `Linear` keeps them."""

    def sides(device: str) -> dict[str, Side]:
        shapes = [(inner, hidden), (hidden, outer), *[(inner, hidden)] * gated]
        weights = [_random(device, *shape[:: -1 if gated else 1]) * shape[0] ** -0.5 for shape in shapes]
        operands = [_random(device, rows, inner), *weights]
        gradient = _random(device, rows, outer) if backward else None
        ours, theirs = (_our_gated_mlp, _gated_mlp) if gated else (ops.mlp, _gelu_mlp)

        @cache
        def compiled() -> Callable[..., Tensor]:
            """On first use, as even its imports take seconds."""
            torch.compiler.reset()  # After a few shapes, it would stop compiling.
            return torch.compile(theirs, dynamic=False)

        functions = {OURS: ours, "eager": theirs, "compiled": lambda *operands: compiled()(*operands)}
        return {name: Side(_call(function, operands, gradient)) for name, function in functions.items()}

    kind = "Gated SiLU MLP" if gated else "GELU MLP"
    return Case(_name(f"{kind} {rows, inner, hidden, outer}", "with backward" if backward else "forward"), sides)


def mask(power: int, packed: bool) -> Case:
    shape = 2 ** (power - 12), 2**12

    def sides(device: str) -> dict[str, Side]:
        theirs = torch.zeros(shape, dtype=torch.uint8, device=device)
        out = torch.zeros(shape[0], shape[1] // 8 if packed else shape[1], dtype=torch.uint8, device=device)
        return {
            OURS: Side(partial(ops.dropout_mask, shape, 0.1, device=device, packed=packed, out=out)),
            "eager": Side(partial(theirs.bernoulli_, 0.9)),
        }

    return Case(f"Mask of 2^{power}, {'packed' if packed else 'as bytes'}", sides)


def dropout(rows: int, columns: int) -> Case:
    def sides(device: str) -> dict[str, Side]:
        x = _random(device, rows, columns)
        return {OURS: Side(partial(ops.dropout, x, 0.1)), "eager": Side(partial(F.dropout, x, 0.1))}

    return Case(f"Dropout {rows, columns}, forward", sides)


def tiny(name: str, function: Callable[..., object], shape: Sequence[int]) -> Case:
    """In f32, which NumPy has without help."""

    def sides(device: str) -> dict[str, Side]:
        x = torch.randn(shape)
        kinds = x.numpy(), x.to(device), x.to(device, copy=True).requires_grad_()
        return {kind: Side(partial(function, each)) for kind, each in zip(OPERAND_KINDS, kinds, strict=True)}

    return Case(f"Tiny {name}", sides)


TINY = [
    tiny("MLP", lambda x: ops.mlp(x, x, x), (16, 16)),
    tiny("attention", lambda x: ops.attention(x, x, x, causal=True), (1, 1, 4, 16)),
    tiny("dropout", lambda x: ops.dropout(x, 0.1), (4, 32)),
]


def sections(device: str) -> list[Section]:
    if device == "cpu":
        attention_peers, attention_shapes = ["eager"], [(2, 12, 1024, 64)]
        mlp_shapes = [
            (2**18, 64, 64, 64),
            (2**17, 128, 128, 128),
            (2**15, 128, 512, 128),
            (8192, 256, 256, 256),
            (2048, 768, 3072, 768),
        ]
        mask_power, batch = 26, 1
    else:
        attention_peers, attention_shapes = ["flash", "cudnn"], [(16, 12, 1024, 64), (4, 16, 4096, 128)]
        mlp_shapes = [(2**20, 64, 64, 64), (2**20, 128, 128, 128), (2**18, 128, 512, 128), (2**17, 256, 1024, 256)]
        mlp_shapes.append((16384, 768, 3072, 768))
        mask_power, batch = 28, 16
    tuned_attention = [attention(*each) for each in product(attention_shapes, (0.1, 0.0), (False, True))]
    other_attention = [
        attention((batch, 12, 777, 64), backward=True, causal=False, key_heads=4, keys=1234),
        attention((batch, 8, 2048, 64), backward=True, window=256),
        attention((batch, 32, 1, 128), causal=False, key_heads=8, keys=4096),
        attention((batch, 4, 1024, 256), backward=True),
    ]
    other_mlps = [
        mlp(1000 * batch, 576, 1536, 576, gated=True),
        mlp(8, 768, 3072, 768),
        mlp(30000 * batch, 96, 384, 96, backward=True),
        mlp(1024 * batch, 768, 3072, 768, backward=True),
    ]
    return [
        Section("Attention", attention_peers, tuned_attention),
        Section("Attention, not tuned for", attention_peers, other_attention),
        Section("MLP (rows, in, hidden, out)", ["eager", "compiled"], [mlp(*shape) for shape in mlp_shapes]),
        Section("MLP, not tuned for", ["eager", "compiled"], other_mlps),
        Section("Dropout", ["eager"], [mask(mask_power, False), mask(mask_power, True), dropout(4096 * batch, 1000)]),
    ]
