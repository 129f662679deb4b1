"""Guard mode, the kernel cache, and what the process may use."""

import os
import subprocess
import sys

import pytest
from cases import ROWS, gated_mlp

import castiron
from castiron import CastironError, machine
from castiron.backends import reference
from castiron.cache import cache_folder
from castiron.runtime.compile import compile
from castiron.runtime.guard import GuardError


def end_of(placement, rows):
    return placement.offset + placement.spec.nbytes({ROWS: rows})


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        (lambda plan, kernel: end_of(plan.buffers[kernel.name], 1), "wrote past the end of node5_0"),
        (lambda plan, kernel: end_of(plan.buffers["weight1"], 1), "wrote past the end of weight1"),
        (lambda plan, kernel: plan.buffers["x"].offset + 7, "wrote inside x, 7 bytes"),
        (
            lambda plan, kernel: slice(plan.buffers[kernel.name].offset, end_of(plan.buffers[kernel.name], 1)),
            "left NaN",
        ),
    ],
)
def test_guard_mode_names_the_kernel_that_trespassed(monkeypatch, stray, message):
    case, run = gated_mlp("f32"), reference.Interpreter.run
    compiled = compile(case.graph, reference.ReferenceBackend(), {ROWS: 29}, guard=True)
    where = stray(compiled.plan, compiled.schedule.kernels[0])

    def faulty(self, sizes, kernels):
        run(self, sizes, kernels)
        self._owner.read(range(compiled.plan.total_bytes))[where] = 0xFF if isinstance(where, slice) else 1

    monkeypatch.setattr(reference.Interpreter, "run", faulty)
    with pytest.raises(GuardError, match=rf"Kernel 0 \(node5_0\) {message}"):
        case.run(reference.ReferenceBackend())


def test_guard_mode_catches_a_plan_that_frees_a_buffer_too_early(llama):
    model = castiron.load(llama, guard=True)
    residual = model.plan.layers[0].residual1
    model.plan.buffers[residual.name] = residual._replace(last_use=residual.first_use)
    with pytest.raises(GuardError, match=r"\(layers.0.residual2\) left NaN"):
        model.logits([1, 2, 3])


def test_kernels_come_from_the_cache_unless_it_is_damaged(llama, tmp_path):
    def run(cache):
        script = f"""
import castiron
from castiron.backends.cpu import jit
compiled, compile_object = [], jit.compile_object
jit.compile_object = lambda *arguments: compiled.append(1) or compile_object(*arguments)
print(castiron.load({str(llama)!r}).generate([1], 5).logprobs, len(compiled))"""
        output = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"CASTIRON_CACHE": str(cache)}
        )
        result, count = output.rsplit(maxsplit=1)
        return result, int(count)

    result, count = run(tmp_path)
    assert count > 0 and run(tmp_path) == (result, 0)
    first, second, third, *_ = (tmp_path / "kernels").iterdir()
    first.write_bytes(first.read_bytes()[:-9])
    second.write_bytes(third.read_bytes())
    assert run(tmp_path) == (result, 2)
    assert run(first) == (result, count)  # No folder can be made there.


def test_native_code_calls_no_allocator(llama):
    castiron.load(llama, weights="q8_0")
    names = b"".join(path.read_bytes() for path in cache_folder("kernels").iterdir())  # Symbols are plain text.
    assert b"pthread_cond_wait" in names
    assert b"alloc" not in names and b"mmap" not in names


def test_an_instruction_set_that_we_lack_is_refused(llama, monkeypatch):
    monkeypatch.setenv("CASTIRON_ISA", "mmx")
    with pytest.raises(CastironError, match=r"CASTIRON_ISA is 'mmx'.*generic"):
        castiron.load(llama)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/box/cpu.max": "max 100000",
                "pod/cpu.max": "50000 100000",
                "pod/box/memory.max": "3000000",
                "pod/box/memory.stat": "anon 1000000\nfile 500000",
            },
        ),
        (
            "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
            {
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "3000000",
                "memory/memory.stat": "total_rss 1000000",
            },
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine.default_threads(), machine.available_memory()) == (1, 2_000_000)


def test_two_processors_of_one_core_get_one_thread(tmp_path, monkeypatch):
    for cpu in (0, 8):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text("0,8\n")
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda process: {0, 8})
    assert machine.default_threads() == 1
