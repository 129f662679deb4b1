"""Asks an x86 CPU what it can run, from generated code. Intel's manual, volume 2, gives the bits under CPUID."""

from collections.abc import Iterable

from castiron.backends.cpu.llvm import BOOL, I32, Value, Variable, instruction, when

_EAX, _EBX, _ECX = range(3)
_BITS = {  # The leaf, the subleaf, the register and the bit.
    "fma": (1, 0, _ECX, 12),
    "popcnt": (1, 0, _ECX, 23),
    "osxsave": (1, 0, _ECX, 27),
    "f16c": (1, 0, _ECX, 29),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "avx512bf16": (7, 1, _EAX, 5),
}
_SAVED_REGISTERS = {"avx2": 0x06, "avx512f": 0xE6}  # The bits of XCR0 with which the system promises to keep them.


def _cpuid(leaf: int, subleaf: int) -> list[Value]:
    return instruction("cpuid", ("ax", "bx", "cx", "dx"), ax=I32(leaf), cx=I32(subleaf))


def has_features(features: Iterable[str]) -> Value:
    present = Variable(BOOL(True))
    for feature in features:
        for leaf, subleaf, register, bit in (_BITS[feature], _BITS["osxsave"]):
            present.value &= (_cpuid(0, 0)[_EAX] >= leaf) & (_cpuid(leaf, subleaf)[register] >> bit & 1).eq(1)
        if mask := _SAVED_REGISTERS.get(feature):
            with when(present.value):
                present.value = (instruction("xgetbv", ("ax", "dx"), cx=I32(0))[0] & mask).eq(mask)
    return present.value
