"""The operations on PyTorch's tensors. `torch.compile` traces whatever is called before a custom op."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from castiron.errors import CastironError
from castiron.ops import custom_ops
from castiron.ops.library import Data, Facts
from castiron.ops.recipe import ARGUMENTS, DTYPES

_DTYPES = {name: getattr(torch, name) for name in DTYPES}
_FACTORS = "a", "w", "v", "gate", "gate2", "q", "k"  # Autocast lowers these.
_ADDED = "bias1", "bias2", "gate_bias", "gate2_bias", "scale1", "scale2", "residual1", "residual"


class _PyTorch:
    kind: type[Any] = Tensor

    def apply(
        self, recipe: Any, inputs: dict[str, Data], numbers: Sequence[int], outs: Mapping[str, Data]
    ) -> list[Data]:
        ops, inputs = _OPS[type(recipe)], _autocast(inputs)
        wanted = [name for name, each in inputs.items() if each.requires_grad] if torch.is_grad_enabled() else []
        if "alibi_slopes" in wanted:
            raise CastironError("alibi_slopes cannot have a gradient. Detach them.")
        if outs and not wanted and not any(each.requires_grad for each in outs.values()):
            written = list(outs.values())
            made = ops.into(written, list(inputs.values()), " ".join([*inputs, *outs]), "", numbers, *recipe)
            if not torch.compiler.is_compiling():
                torch.autograd.graph.increment_version([each for each in written if not each.is_inference()])
            return [outs.get(name, made) for name in recipe.results]
        if wanted:  # The caller may advance its key, or overwrite an input with a result, before backward reads them.
            inputs = {
                name: each.clone() if name in ("seed", "offset") or any(each is out for out in outs.values()) else each
                for name, each in inputs.items()
            }
        results = ops.forward(list(inputs.values()), " ".join(inputs), " ".join(wanted), numbers, *recipe)
        return [
            _fill(name, outs[name], each) if name in outs else each
            for name, each in zip(recipe.results, results, strict=False)
        ]

    def fingerprint(self, array: Data) -> Hashable:
        return array.shape, array.stride(), array.dtype, array.device

    def facts(self, array: Data) -> Facts:
        return Facts(tuple(array.shape), array.stride(), custom_ops.dtype_name(array), str(array.device))

    def strides(self, array: Data) -> Sequence[int]:
        strides: Sequence[int] = array.stride()
        return strides

    address = staticmethod(Tensor.data_ptr)

    def new(self, shape: Sequence[int], dtype: str, device: Any, strides: Sequence[int] | None = None) -> Data:
        if strides is None:
            return torch.empty(shape, dtype=_DTYPES[dtype], device=device)
        return torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device=device)

    def integers(self, values: Any, like: Data) -> Data:
        return (
            values.to(like.device)
            if isinstance(values, Tensor)
            else torch.tensor(values, dtype=torch.int64, device=like.device)
        )

    def peek(self, values: Any) -> Any:
        if torch.compiler.is_compiling() or (isinstance(values, Tensor) and not values.is_cpu):
            return None
        return values.tolist() if isinstance(values, Tensor) else np.asarray(values).tolist()

    def stack(self, arrays: Sequence[Data]) -> Data:
        return torch.stack(list(arrays))

    def fresh_key(self, device: Any, draws: int) -> tuple[Data, int]:
        return torch.randint(-(2**63), 2**63 - 1, (1,), device=device), 0

    def own_seed(self) -> int:
        return torch.initial_seed()

    threads = staticmethod(torch.get_num_threads)

    def stream(self, device: str) -> int:
        return 0 if device == "cpu" else torch.cuda.current_stream().cuda_stream


def _autocast(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """What is added to a product keeps f32, which kernels take as it is."""
    lead = inputs.get("a", inputs.get("q"))
    if lead is None or not torch.is_autocast_enabled(kind := "cuda" if lead.is_cuda else "cpu"):
        return inputs
    dtype, halves = torch.get_autocast_dtype(kind), (torch.float16, torch.bfloat16)
    lowered = {**dict.fromkeys(_FACTORS, (torch.float32, *halves)), **dict.fromkeys(_ADDED, halves)}
    return {name: each.to(dtype) if each.dtype in lowered.get(name, ()) else each for name, each in inputs.items()}


def _fill(name: str, out: Tensor, result: Tensor) -> Tensor:
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        wanted, found = (f"{custom_ops.dtype_name(each)} {list(each.shape)} on {each.device}" for each in (result, out))
        raise CastironError(f"{ARGUMENTS[name]} must be {wanted}, but it is {found}.")
    return out.copy_(result)


PYTORCH = _PyTorch()
_OPS = custom_ops.register(PYTORCH)
