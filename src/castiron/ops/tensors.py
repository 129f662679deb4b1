"""The operations on PyTorch's tensors. `torch.compile` traces whatever is called before a custom op."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from castiron.errors import CastironError
from castiron.ir.dims import round_up
from castiron.ops import custom_ops
from castiron.ops.autograd import apply_eagerly
from castiron.ops.calls import Job, describe, execute, require_one_device
from castiron.ops.layouts import new_strides
from castiron.ops.library import Data, Facts, Key, fill
from castiron.ops.recipe import ARGUMENTS, DTYPE_NAMES, DTYPES, Operand, Recipe
from castiron.ops.seeds import GENERATOR

_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_PLAIN = {Tensor, torch.nn.Parameter}
_DTYPES = {name: getattr(torch, name) for name in DTYPES}
_FACTORS = "a", "w", "v", "gate", "gate2", "q", "k"  # Autocast lowers these.
_ADDED = "bias1", "bias2", "gate_bias", "gate2_bias", "scale1", "scale2", "residual1", "residual"


class _PyTorch:
    kind: type[Any] = Tensor

    def apply(
        self, recipe: Recipe, inputs: dict[str, Data], numbers: Sequence[int], outs: Mapping[str, Data]
    ) -> Sequence[Data]:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, inputs.values())):
            raise CastironError("Castiron's operations have no forward-mode derivative.")
        if torch._C._is_any_autocast_enabled():
            inputs = _autocast(inputs)
        wanted = tuple([name for name, each in inputs.items() if each.requires_grad]) if torch.is_grad_enabled() else ()
        if outs and not wanted and not any(each.requires_grad for each in outs.values()):
            return _write(recipe, inputs, numbers, outs)
        if "alibi_slopes" in wanted:
            raise CastironError("alibi_slopes cannot have a gradient. Detach them.")
        job, tensors = Job(recipe, tuple(inputs), wanted), list(inputs.values())
        if wanted and outs:  # An output may overwrite what backward will read.
            tensors = [each.clone() for each in tensors]
        elif wanted and "offset" in inputs:  # And the caller may advance this.
            tensors[job.names.index("offset")] = inputs["offset"].clone()
        if wanted and _is_plain(tensors):
            results = apply_eagerly((_execute, _run, job, numbers), *tensors)
        else:
            results = _run(job, tensors, numbers)
        if not outs:
            return results[: len(recipe.results)]
        named = zip(recipe.results, results, strict=False)
        return [fill(self, name, outs[name], each) if name in outs else each for name, each in named]

    def fingerprint(self, array: Data) -> Hashable:
        return array.shape, array.stride(), array.dtype, array.device, array.is_neg()

    def facts(self, array: Data) -> Facts:
        return Facts(
            tuple(array.shape), None if array.is_neg() else array.stride(), _dtype_name(array), str(array.device)
        )

    def strides(self, array: Data) -> Sequence[int]:
        strides: Sequence[int] = array.stride()
        return strides

    address = staticmethod(Tensor.data_ptr)

    def backed(self, name: str, array: Data) -> Data:
        if array._is_zerotensor():  # Autograd's stand-in for a gradient of zeros.
            return array.new_zeros(array.shape)
        if array.numel():
            raise CastironError(f"{ARGUMENTS.get(name, name)} has no memory: its storage was freed.")
        return array

    def new(self, shape: Sequence[int], dtype: str, device: Any) -> Data:
        return torch.empty(shape, dtype=_DTYPES[dtype], device=device)

    def maker(self, shape: Sequence[int], dtype: str, device: Any, strides: Sequence[int]) -> Callable[[], Data]:
        return partial(torch.empty_strided, shape, strides, dtype=_DTYPES[dtype], device=torch.device(device))

    def integers(self, values: Any, like: Data) -> Data:
        if isinstance(values, Tensor):
            return values.to(like.device)
        return torch.tensor(values, dtype=torch.int64, device=like.device)

    def peek(self, values: Any) -> Any:
        if torch.compiler.is_compiling() or (isinstance(values, Tensor) and not values.is_cpu):
            return None
        return values.tolist() if isinstance(values, Tensor) else np.asarray(values).tolist()

    def stack(self, arrays: Sequence[Data]) -> Data:
        return torch.stack(list(arrays))

    def fresh_key(self, device: Any, draws: int) -> Key:
        """On a GPU, drawing a seed is a launch. Unless that must be replayed, the generator's own state will do."""
        if device.type != "cuda" or _is_traced() or torch._C._cuda_isCurrentStreamCapturing():
            return {"seed": torch.randint(-(2**63), 2**63 - 1, (1,), device=device)}, [0, 0]
        generator = torch.cuda.default_generators[device.index]
        with GENERATOR.lock:
            generator.set_offset((offset := generator.get_offset()) + round_up(draws, 4))
        # With another seed than PyTorch's own kernels have, so that we never draw the words that they do.
        return {}, [generator.initial_seed() - 2**63, offset]

    def own_seed(self) -> int:
        return torch.initial_seed()

    threads = staticmethod(torch.get_num_threads)

    def stream(self, device: str) -> int:
        """The public call builds an object, which takes as long as a launch."""
        return 0 if device == "cpu" else torch._C._cuda_getCurrentRawStream(int(device[5:]))


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _is_traced() -> bool:
    """Whether numbers from the host would become constants of a graph."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return is_in_torch_dispatch_mode() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def _is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing is watching, so that going through the dispatcher would only take time."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active():
        return False
    return _PLAIN.issuperset(map(type, tensors)) and not tensors[0].is_meta and not torch._C._is_tracing()


def _run(job: Job, tensors: Sequence[Tensor], numbers: Sequence[int], outs: int = 0) -> Sequence[Tensor]:
    direct = _is_plain(tensors) and not (job.backward and torch.is_grad_enabled())  # Or a second derivative is lost.
    return _execute(job, tensors, numbers) if direct else custom_ops.dispatch(job, tensors, numbers, outs)


def _execute(job: Job, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    if tensors[0].is_cuda and tensors[0].get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(tensors[0].device):  # Launching makes a GPU the current one.
            return execute(PYTORCH, job, tensors, numbers)
    return execute(PYTORCH, job, tensors, numbers)


def _pretend(job: Job, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    require_one_device(job.names, [each.device for each in tensors])
    named = zip(job.names, tensors, strict=True)
    boundary, uses = describe(job, [Operand(name, tuple(each.shape), _dtype_name(each)) for name, each in named])
    made = (uses[name] for name in boundary.outputs if name not in job.names)
    return [PYTORCH.maker(use.shape, DTYPE_NAMES[use.dtype], tensors[0].device, new_strides(use))() for use in made]


def _write(
    recipe: Recipe, inputs: Mapping[str, Tensor], numbers: Sequence[int], outs: Mapping[str, Tensor]
) -> list[Tensor]:
    made = _run(Job(recipe, (*inputs, *outs)), [*inputs.values(), *outs.values()], numbers, len(outs))
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([each for each in outs.values() if not each.is_inference()])
    return [outs[name] if name in outs else made[0] for name in recipe.results]


def _autocast(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """What is added to a product keeps f32, which kernels take as it is."""
    lead = inputs.get("a", inputs.get("q"))
    if lead is None or not torch.is_autocast_enabled(kind := "cuda" if lead.is_cuda else "cpu"):
        return inputs
    dtype, halves = torch.get_autocast_dtype(kind), (torch.float16, torch.bfloat16)
    lowered = {**dict.fromkeys(_FACTORS, (torch.float32, *halves)), **dict.fromkeys(_ADDED, halves)}
    return {name: each.to(dtype) if each.dtype in lowered.get(name, ()) else each for name, each in inputs.items()}


PYTORCH = _PyTorch()
custom_ops.register(_execute, _pretend)
