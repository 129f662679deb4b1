"""Generated code that asks a CPU what it can run, for exports."""

from castiron.backends.cpu.isa.base import Isa
from castiron.backends.cpu.llvm import BOOL, I32, I64, Value, Variable, call, instruction, when

_EAX, _EBX, _ECX = range(3)
_CPUID_BITS = {  # The leaf, the subleaf, the register and the bit.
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
    "avxvnni": (7, 1, _EAX, 4),
    "avx512bf16": (7, 1, _EAX, 5),
}
_SAVED_REGISTERS = {"avx2": 0x06, "avx512f": 0xE6}  # The bits of XCR0 with which the system promises to keep them.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_HWCAP_BITS = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13), "bf16": (_AT_HWCAP2, 14)}  # Linux's, on AArch64.


def _cpuid_has(feature: str) -> Value:
    leaf, subleaf, register, bit = _CPUID_BITS[feature]
    highest, found = (
        instruction("cpuid", ("ax", "bx", "cx", "dx"), ax=I32(each), cx=I32(subleaf)) for each in (0, leaf)
    )
    return (highest[_EAX] >= leaf) & (found[register] >> bit & 1).eq(1)


def can_run(isa: Isa) -> Value:
    present = Variable(BOOL(True))
    for feature in isa.features:
        if isa.architecture == "aarch64":
            word, bit = _HWCAP_BITS[feature]
            present.value &= (call("getauxval", I64, I64(word)) >> bit & 1).eq(1)
            continue
        present.value &= _cpuid_has(feature) & _cpuid_has("osxsave")
        if mask := _SAVED_REGISTERS.get(feature):
            with when(present.value):
                present.value = (instruction("xgetbv", ("ax", "dx"), cx=I32(0))[0] & mask).eq(mask)
    return present.value
