"""Instruction sets, one file each, and the choice among them."""

import os
from typing import NamedTuple

import llvmlite.binding as llvm

from castiron.backends.cpu.isa.avx2 import AVX2
from castiron.backends.cpu.isa.avx512 import AVX512
from castiron.backends.cpu.isa.base import GENERIC, Isa
from castiron.errors import CastironError

__all__ = ["GENERIC", "ISAS", "Isa", "Target", "host_target", "usable_isas"]

ISAS = {isa.name: isa for isa in (AVX512, AVX2, GENERIC)}  # Best first.


class Target(NamedTuple):
    """What machine code is made for. `cpu` and `features` are LLVM's."""

    isa: Isa
    cpu: str
    features: str


def usable_isas() -> list[str]:
    present = llvm.get_host_cpu_features()
    return [name for name, isa in ISAS.items() if all(map(present.get, isa.features))]


def host_target() -> Target:
    usable = usable_isas()
    name = os.environ.get("CASTIRON_ISA") or usable[0]
    if name not in usable:
        why = "this CPU cannot run" if name in ISAS else "Castiron does not have"
        raise CastironError(f"CASTIRON_ISA is {name!r}, which {why}. Unset it, or choose from {', '.join(usable)}.")
    return Target(ISAS[name], llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
