"""What can be known of real GPUs without one: their plans, their launches, and that every kernel compiles for them."""

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from cases import ROWS, stored_blocks
from judges import BF16, layers, outcome, qkv

import castiron
from castiron import CastironError, ops
from castiron.backends import Capacity
from castiron.backends.gpu import executable
from castiron.backends.gpu.backend import GpuBackend
from castiron.backends.gpu.kernels.matmul import tilings
from castiron.backends.gpu.target import Target
from castiron.backends.host import HostArena
from castiron.ops import calls
from castiron.runtime import devices
from castiron.runtime.compile import compile
from castiron.runtime.program import Program

H100, A100, MI300 = Target(90, 132, 227 << 10), Target(80, 108, 163 << 10), Target("gfx942", 304, 64 << 10)
RTX4090 = Target(89, 128, 99 << 10)

LLAMA = dict(model_type="llama", vocab_size=4096, hidden_size=512, intermediate_size=2048, num_attention_heads=8)
LLAMA |= dict(num_key_value_heads=2, num_hidden_layers=1, dtype="bfloat16")
GPT2 = dict(model_type="gpt2", vocab_size=4099, n_embd=256, n_head=4, n_layer=1)


class Recorder:
    """A device that runs nothing."""

    name = "recorder"

    def __init__(self, target, memory=80 << 30):
        self.target, self.memory, self.routines, self.events = target, memory, {}, []

    def capacity(self):
        return Capacity("GPU memory", self.memory, self.memory, 1 << 20)

    def allocate(self, size):
        self.events.append("allocate")
        return HostArena(size, range(0))

    def load(self, routines):
        self.routines.update(dict.fromkeys(routines))
        return list(routines)

    def launch(self, calls):
        self.events += ["launch" for _ in calls]

    def template(self, calls):
        return lambda addresses, stream: None

    def record(self, calls):
        return lambda: self.events.append("replay")


@pytest.fixture
def on(monkeypatch):
    def plug(*arguments):
        device = Recorder(*arguments)
        monkeypatch.setattr(devices, "_open_gpu", lambda *_: GpuBackend(device))
        return device

    return plug


@pytest.fixture
def folder(tmp_path):
    def write(config, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return tmp_path

    return write


_COMPILE = """
import pickle, sys
from castiron.backends.gpu import compiler
target, routines = pickle.load(sys.stdin.buffer)
assert all(each.code.startswith(b"\\x7fELF") for each in compiler.build(routines, target))
if target.is_nvidia:  # A launch passes five arguments for a descriptor, and two beyond the routine's own.
    routine = max(routines, key=lambda each: each.source.count(".load(["))
    ptx = compiler.compile_routine(target, routine).asm["ptx"]
    assert ptx.count(".param .") == sum(5 if "tensordesc" in kind else 1 for kind in routine.types) + 2
"""


def compile_all(device):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    job = pickle.dumps((device.target, list(device.routines)))
    subprocess.run([sys.executable, "-c", _COMPILE], input=job, env=environment, check=True)


@pytest.mark.parametrize("target", [H100, A100, MI300], ids=lambda target: str(target.architecture))
def test_every_kind_of_kernel_compiles_and_fits(target, on, folder, monkeypatch):
    device = on(target)
    monkeypatch.setattr(tilings, "_LONG", 30 << 20)  # So that models this small use the copy engine too.
    model = castiron.load(folder(LLAMA), "cuda", "q8_0", random_weights=True)
    model.generate([1] * 9, 2, ignore_eos=True)
    castiron.load(folder(LLAMA), "cuda", random_weights=True).generate([1] * 2000, 2, ignore_eos=True)
    castiron.Trainer(folder(GPT2), 8192, device="cuda", random_weights=True).step([[1] * 1024] * 8)
    assert len(device.routines) > 50
    compile_all(device)


@pytest.mark.parametrize("target", [H100, A100, RTX4090, MI300], ids=lambda target: str(target.architecture))
def test_the_kernels_of_the_operations_compile_and_fit(target, monkeypatch):
    backend = GpuBackend(device := Recorder(target))
    monkeypatch.setattr(calls, "backend_for", lambda *_: backend)
    calls.forget()
    for widths in [(128, 128, 128), (256, 512, 256)]:
        ops.mlp(**layers(3, *widths, BF16, "bias1 residual"), activation=torch.sin)
    outcome(ops.attention, qkv(1, 2, 3, 3, 256, BF16) | dict(dropout_p=0.1, seq_starts=[0, 1], return_randvals=True))
    ops.attention(**qkv(1, 4, 3, 3, 64, BF16, 1), mask=torch.zeros(3, 3), window=2, alibi_slopes=torch.ones(4))
    ops.dropout(torch.zeros(3, 3), 0.1)
    ops.dropout_mask((3, 3), 0.1, packed=True)
    calls.forget()
    assert len(device.routines) > 12
    compile_all(device)


@pytest.mark.parametrize("target", [H100, MI300], ids=lambda target: str(target.architecture))
def test_the_kernels_of_block_formats_and_further_families_compile(target, on, folder):
    device = on(target)
    small = dict(model_type="gemma3_text", head_dim=128, sliding_window=64, query_pre_attn_scalar=128)
    castiron.load(folder(LLAMA | small), "cuda", "q4_0", random_weights=True).generate([1] * 9, 2, ignore_eos=True)
    for name in ("q4_k", "q6_k", "iq4_nl"):
        case = stored_blocks(name)
        program = Program(compile(case.graph, GpuBackend(device), {ROWS: 80}))
        program.executable.store("weight0", case.weights["weight0"], 0)
        program.run({ROWS: 1})
    compile_all(device)


def test_a_decode_step_is_one_graph(on, folder):
    device = on(H100)
    model = castiron.load(folder(LLAMA), "cuda", random_weights=True)
    model.generate([1, 2, 3], 3, ignore_eos=True)
    routines, device.events = len(device.routines), []
    model.generate([4, 5, 6], 20, ignore_eos=True)
    assert device.events == ["replay"] * 20 and len(device.routines) == routines


def test_training_steps_of_nearly_one_size_share_their_graphs(on, folder):
    device = on(H100)
    trainer = castiron.Trainer(folder(GPT2), 1024, device="cuda", random_weights=True)
    trainer.step([[1] * 400, [2] * 590])
    device.events = []
    trainer.step([[1] * 700, [2] * 10, [3] * 301])
    assert device.events == ["replay"] * 4  # Its segments.


def test_launches_grow_with_the_layers_and_not_with_their_weights(on, folder):
    def launches(layers):
        device = on(H100)
        trainer = castiron.Trainer(folder(GPT2, n_layer=layers), 8192, device="cuda", random_weights=True)
        device.events = []
        trainer.step([[1] * 1024] * 8)
        return device.events.count("launch")

    assert launches(3) - launches(2) <= 26


def test_only_so_many_graphs_are_kept(on, folder, monkeypatch):
    monkeypatch.setattr(executable, "_MOST_GRAPHS", 2)
    device = on(H100)
    model = castiron.load(folder(LLAMA), "cuda", random_weights=True)
    for length in (3, 4, 3, 5, 3):
        model.generate([1] * length, 1)
    assert device.events.count("replay") == 2
    model.generate([1] * 4, 1)
    assert device.events[-1] == "launch"


def test_too_little_memory_is_refused_before_any_work(on, folder):
    device = on(H100, 8 << 20)
    with pytest.raises(CastironError, match=r"needs .* of GPU memory \(weights .* 8.0 MiB is available"):
        castiron.load(folder(LLAMA), "cuda", random_weights=True)
    with pytest.raises(CastironError, match=r"the memory budget is 6.0 MiB"):
        castiron.Trainer(folder(GPT2), device="cuda", random_weights=True)
    assert not device.events and not device.routines


def test_auto_takes_a_usable_gpu(on, llama, monkeypatch):
    monkeypatch.delenv("CASTIRON_DEVICE")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    on(H100)
    assert castiron.load(llama).device == "GPU (recorder)"


@pytest.mark.parametrize(
    ("hide", "message"),
    [("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "NVIDIA"), ("sys.modules['triton'] = None", "pip install '.[gpu]'")],
)
def test_without_a_gpu_cuda_is_refused_and_auto_takes_the_cpu(llama, hide, message):
    def plan(*options):
        script = f"import os, sys; {hide}; from castiron.cli import main; main()"
        return subprocess.run(
            [sys.executable, "-c", script, "plan", llama, *options], env=environment, capture_output=True, text=True
        )

    environment = {name: x for name, x in os.environ.items() if name not in ("TRITON_INTERPRET", "CASTIRON_DEVICE")}
    refusal = plan("--device", "cuda")
    assert refusal.returncode == 1 and message in refusal.stderr and refusal.stderr.count("\n") == 1
    assert json.loads(plan("--json").stdout)["device"].startswith("CPU")
