"""Instruction sets, one file for each family, and the choice among them."""

import os
from typing import NamedTuple

import llvmlite.binding as llvm

from castiron.backends.cpu.isa.avx2 import AVX2, AVX2_VNNI
from castiron.backends.cpu.isa.avx512 import AVX512, AVX512_BASE, AVX512_VNNI
from castiron.backends.cpu.isa.base import GENERIC, Isa
from castiron.backends.cpu.isa.neon import NEON, NEON_BF16
from castiron.errors import CastironError

__all__ = ["GENERIC", "ISAS", "Isa", "Target", "host_target", "least_target", "usable_isas"]

_BEST_FIRST = AVX512, AVX512_VNNI, AVX512_BASE, AVX2_VNNI, AVX2, NEON_BF16, NEON, GENERIC
ISAS = {isa.name: isa for isa in _BEST_FIRST}


class Target(NamedTuple):
    """What machine code is made for. `cpu`, `features` and `triple` are LLVM's."""

    isa: Isa
    cpu: str
    features: str
    triple: str = llvm.get_process_triple()


def least_target(isa: Isa) -> Target:
    """Uses nothing beyond the instruction set. Another architecture than this machine's is taken to run Linux."""
    own = llvm.get_process_triple().replace("arm64", "aarch64")
    triple = own if own.startswith(isa.architecture) else f"{isa.architecture}-unknown-linux-gnu"
    features = ",".join(f"+{name}" for name in isa.features)
    return Target(isa, "x86-64" if triple.startswith("x86_64") else "generic", features, triple)


def usable_isas() -> list[str]:
    """On this CPU, the best first."""
    present = llvm.get_host_cpu_features()
    usable = [isa for isa in _BEST_FIRST if all(map(present.get, isa.features))]
    if any(map(present.get, usable[0].slow_with)):
        usable[:2] = usable[1::-1]
    return [isa.name for isa in usable]


def host_target() -> Target:
    usable = usable_isas()
    name = os.environ.get("CASTIRON_ISA") or usable[0]
    if name not in usable:
        why = "this CPU cannot run" if name in ISAS else "Castiron does not have"
        raise CastironError(f"CASTIRON_ISA is {name!r}, which {why}. Unset it, or choose from {', '.join(usable)}.")
    if name != usable[0]:
        return least_target(ISAS[name])
    return Target(ISAS[name], llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
