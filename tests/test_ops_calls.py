"""What holds for every fused operation: NumPy, threads, processes and the kernel cache."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import judges
import numpy as np
import pytest
import torch
from judges import BF16, F32, REAL_GPU, assert_near, differing, layers, moved, on, outcome, qkv

from castiron import CastironError, ops

device = judges.device

CALLS = {  # The operation, and its arguments for a count of rows or tokens.
    "narrow mlp": (ops.mlp, lambda n, dtype: layers(n, 48, 80, 48, dtype, "bias1 bias2") | dict(dropout1=0.1, seed=n)),
    "wide mlp": (ops.mlp, lambda n, dtype: layers(n, 272, 304, 288, dtype, "gate bias2")),
    "attention": (
        ops.attention,
        lambda n, dtype: qkv(1 + n % 2, 4, n, n + 9, 48, dtype, key_heads=1) | dict(causal=True, dropout_p=0.1, seed=n),
    ),
    "dropout": (ops.dropout, lambda n, dtype: dict(x=layers(n, 48, 1, 1, dtype)["a"], p=0.1, seed=n)),
}


def as_arrays(arguments, dtype=np.float32):
    return {name: x.float().numpy().astype(dtype) if torch.is_tensor(x) else x for name, x in arguments.items()}


def with_numpy(name, count):
    operation, arguments = CALLS[name]
    return operation, as_arrays(arguments(count, F32))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["narrow mlp", "attention", "dropout"])
def test_numpy_gives_the_bits_of_pytorch(name, dtype):
    element = pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    operation, arguments = CALLS[name]
    tensors = arguments(37, getattr(torch, dtype))
    got = operation(**as_arrays(tensors, element))
    assert isinstance(got, np.ndarray) and got.dtype == element
    assert np.array_equal(got.astype(np.float32), operation(**tensors).float())


def backwards_and_read_only(x):
    x = np.flip(np.flip(x).copy())
    x.flags.writeable = False
    return x


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize("layout", [backwards_and_read_only, misaligned, np.asfortranarray])
@pytest.mark.parametrize("name", ["narrow mlp", "attention", "dropout"])
def test_layouts_that_numpy_allows(name, layout):
    operation, arguments = with_numpy(name, 37)
    got = operation(**{key: layout(x) if isinstance(x, np.ndarray) else x for key, x in arguments.items()})
    assert_near(torch.tensor(got), torch.tensor(operation(**arguments)))


def test_numpy_needs_no_pytorch_and_starts_from_the_manuals_seed():
    script = """
import sys
import numpy as np
from castiron import ops

assert np.array_equal(ops.dropout_mask((9, 70), 0.5), ops.dropout_mask((9, 70), 0.5, 67280421310721, 0))
x = np.ones((1, 1, 8, 8), np.float32)
ops.attention(x, x, ops.mlp(ops.dropout(x, 0.5), x[0, 0], x[0, 0], activation=np.tanh))
print("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr


@pytest.fixture
def set_threads():
    threads = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(threads)


@on("cpu", REAL_GPU)
@pytest.mark.parametrize("name", CALLS)
def test_the_bits_are_the_same_again_and_with_any_threads(name, device, set_threads):
    operation, arguments = CALLS[name]
    tensors = arguments(1100, F32)
    first = outcome(operation, tensors, device)
    for threads in (1, 2, 2, 5):
        set_threads(threads)
        assert not differing(first, outcome(operation, tensors, device))


@on("cpu", REAL_GPU)
def test_python_threads_may_call_at_once(device):
    jobs = [(operation, arguments(n, F32)) for n in (300, 37, 150) for operation, arguments in CALLS.values()]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda job: outcome(*job, device), jobs))
    assert not any(differing(got, outcome(*job, device)) for got, job in zip(together, jobs, strict=True))


def _in_the_child(name, arguments):
    return CALLS[name][0](**arguments)


@pytest.mark.parametrize("name", ["narrow mlp", "attention"])
def test_a_fork_after_a_call_can_call_too(name):
    operation, arguments = with_numpy(name, 600)
    want = operation(**arguments)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(_in_the_child, (name, arguments)).get(60), want)
    assert np.array_equal(operation(**arguments), want)


@on("cpu", REAL_GPU)
@pytest.mark.parametrize("name", CALLS)
def test_other_rows_lengths_and_seeds_compile_nothing(name, device, tmp_path, monkeypatch):
    monkeypatch.setenv("CASTIRON_CACHE", str(tmp_path))
    operation, arguments = CALLS[name]
    # No other test has these kernels, which the process would otherwise still hold.
    novelty = {ops.mlp: dict(scale2=0.37), ops.attention: dict(dropout_p=0.37), ops.dropout: dict(p=0.37)}[operation]
    counts = []
    for n in (50, 1, 7, 64, 301, 1500):
        outcome(operation, arguments(n, BF16) | novelty, device)
        counts.append(len(list(tmp_path.glob("kernels/*"))))
    assert counts[0] and counts == [counts[0]] * 6


@on(REAL_GPU)
@pytest.mark.parametrize(("name", "stray"), [("narrow mlp", "bias1"), ("attention", "v")])
def test_an_operand_on_another_device_is_named(name, stray, device):
    operation, arguments = CALLS[name]
    tensors = arguments(5, F32)
    with pytest.raises(CastironError, match=rf"\b{stray}\b"):
        operation(**moved(tensors, device) | {stray: tensors[stray]})
