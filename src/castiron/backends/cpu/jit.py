"""Turns traced modules into machine code in this process, by way of the cache."""

import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from castiron.backends import kernel_cache
from castiron.backends.cpu.isa import Isa, Target
from castiron.backends.cpu.llvm import Module

Tracer = Callable[[Module, str, Isa], None]  # Defines a function of the given name.

_GENERATOR_SOURCES = ("ir", "formats", "primitives", "backends")


@functools.cache
def _generator_digest() -> str:
    """Stands for everything that turns a signature into code, so that a cache hit needs no tracing."""
    package = Path(__file__).parents[2]
    files = sorted(file for folder in _GENERATOR_SOURCES for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"\0".join([llvmlite.__version__.encode(), *map(Path.read_bytes, files)])).hexdigest()


def _target_machine(target: Target, for_linker: bool = False) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # In this process the small code model would not do: beside large arenas, code and constants can land far apart.
    placing = dict(codemodel="small", reloc="pic") if for_linker else dict(codemodel="jitdefault")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, **placing
    )


def compile_object(module: Module, target: Target, exported: str | None = None) -> bytes:
    """For this process, or else for a linker, which then sees only the names that start with `exported`."""
    machine = _target_machine(target, exported is not None)
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*parsed.functions, *parsed.global_variables) if exported else ():
        if not symbol.is_declaration and not symbol.name.startswith(exported):
            symbol.linkage = "internal"
    parsed.verify()
    # Kernels arrive vectorised and unrolled as they should be.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(parsed, builder)
    code: bytes = machine.emit_object(parsed)
    return code


class Library:
    """The functions loaded for one target. They stay until the process ends, as idle threads sleep inside them."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(target))
        self._addresses: dict[str, int] = {}
        self._lock = threading.Lock()

    def address(self, identity: str, trace: Tracer) -> int:
        """Of the function that `trace` defines. Equal identities must give equal code."""
        with self._lock:
            if identity not in self._addresses:
                self._addresses[identity] = self._load(identity, trace)
            return self._addresses[identity]

    def _load(self, identity: str, trace: Tracer) -> int:
        isa, cpu, features, _ = self.target
        key = hashlib.sha256(f"{_generator_digest()} {isa.name} {cpu} {features} {identity}".encode()).hexdigest()[:32]
        name = f"castiron_{key}"
        code = kernel_cache.read(key)
        if code is None:
            module = Module()
            trace(module, name, isa)
            code = compile_object(module, self.target)
            kernel_cache.write(key, code)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        address: int = self._engine.get_function_address(name)
        return address


library = functools.cache(Library)
