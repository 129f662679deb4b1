"""Turns Triton source into machine code, by way of the cache. With a full cache, Triton is never imported."""

import functools
import hashlib
import json
import linecache
import tempfile
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any, NamedTuple

from castiron.backends import kernel_cache
from castiron.backends.gpu.frame import Code, trace_code
from castiron.backends.gpu.source import ENTRY, STAGES
from castiron.backends.gpu.target import Target
from castiron.errors import CastironError
from castiron.machine import collector_paused, default_threads

_REGISTERS = 65536  # Of a processor.
_COMPILING = threading.Lock()  # Triton's settings are the whole process's.


class Routine(NamedTuple):
    source: str
    types: tuple[str, ...]  # Of its arguments.
    warps: int
    stages: int
    crowd: int
    contracts: bool

    @staticmethod
    def of(code: Code, target: Target) -> tuple["Routine", list[Hashable]]:
        """Also gives what each argument stands for."""
        body = trace_code(code, target)
        types = tuple(kind for _, kind in body.arguments.values())
        return Routine(body.source(), types, code.warps, code.stages, code.crowd, code.contracts), list(body.arguments)

    def function(self) -> Any:
        import triton

        name = f"<castiron {hashlib.sha256(self.source.encode()).hexdigest()[:16]}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(keepends=True), name  # Triton reads it.
        scope = {"tl": triton.language, "__name__": "castiron", STAGES: triton.language.constexpr(self.stages)}
        exec(compile(self.source, name, "exec"), scope)
        return triton.jit(scope[ENTRY])


class Binary(NamedTuple):
    shared_bytes: int
    descriptors: list[dict[str, Any]]  # How the code expects each of them to lay its blocks out.
    code: bytes


@functools.cache
def _triton_version() -> str:
    return version("triton")


def build(routines: Sequence[Routine], target: Target) -> list[Binary]:
    context = f"{_triton_version()} {target.architecture} {target.shared_bytes} {Binary._fields}"
    keys = {each: hashlib.sha256(f"{context} {each}".encode()).hexdigest()[:32] for each in routines}
    entries = {each: entry for each, key in keys.items() if (entry := kernel_cache.read(key))}
    if missing := sorted(keys.keys() - entries.keys(), key=lambda each: -len(each.source)):
        import triton

        with (
            _COMPILING,
            collector_paused(),  # Some Pythons fail to parse if a finalizer lets another thread start parsing.
            tempfile.TemporaryDirectory() as folder,
            triton.knobs.cache.scope(),
            triton.knobs.compilation.scope(),
        ):
            triton.knobs.compilation.disable_line_info = True
            triton.knobs.cache.dir = folder  # One cache is enough, and ours checks its entries.
            with ThreadPoolExecutor(default_threads()) as pool:
                for each, binary in zip(missing, pool.map(functools.partial(_compile, target), missing), strict=True):
                    entries[each] = json.dumps(binary[:2]).encode() + b"\n" + binary.code
                    kernel_cache.write(keys[each], entries[each])
    parts = (entries[each].split(b"\n", 1) for each in routines)
    return [Binary._make([*json.loads(sizes), code]) for sizes, code in parts]


def compile_routine(target: Target, routine: Routine) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    kinds = [(index, *kind.partition(":")[::2]) for index, kind in enumerate(routine.types)]
    signature = {f"a{index}": kind for index, kind, _ in kinds}
    aligned = {(index,): [["tt.divisibility", int(size or 16)]] for index, kind, size in kinds if kind[0] == "*"}
    gpu = GPUTarget("cuda", target.architecture, 32) if target.is_nvidia else GPUTarget("hip", target.architecture, 64)
    options = {"num_warps": routine.warps, "num_stages": routine.stages, "enable_fp_fusion": routine.contracts}
    if target.is_nvidia and (registers := _REGISTERS // (32 * routine.warps * routine.crowd) // 8 * 8) < 256:
        options["maxnreg"] = registers
    return triton.compile(triton.compiler.ASTSource(routine.function(), signature, attrs=aligned), gpu, options)


def _compile(target: Target, routine: Routine) -> Binary:
    """With as deep a pipeline as the GPU has room for."""
    for stages in range(routine.stages, 0, -1):
        compiled = compile_routine(target, routine._replace(stages=stages))
        if compiled.metadata.shared <= target.shared_bytes:
            return Binary(
                compiled.metadata.shared, getattr(compiled.metadata, "tensordesc_meta", None) or [], compiled.kernel
            )
    raise CastironError("Attention's heads are too large for this GPU's shared memory. Try bf16, or the device cpu.")
