"""AVX2 with FMA: Intel from Haswell, AMD from Zen. With AVX-VNNI: Intel from Alder Lake."""

from dataclasses import replace

from castiron.backends.cpu.isa.base import ByteDot, Isa, always
from castiron.backends.cpu.llvm import F16, F32, I8, I16, I32, Value, call, constants


def _pairs(unsigned: Value, signed: Value) -> Value:
    """Sums of two products of bytes, which saturate at 16 bits."""
    return call("llvm.x86.avx2.pmadd.ub.sw", I16 * 16, unsigned.view(I8), signed.view(I8))


def _widen(pairs: Value) -> Value:
    return call("llvm.x86.avx2.pmadd.wd", I32 * 8, pairs, pairs.type(1))


def _dot_signed(sums: Value, left: Value, right: Value) -> Value:
    """Whole bytes would saturate, so the right one hands its sign to the left."""
    right = right.view(I8)
    signed = call("llvm.x86.avx2.psign.b", right.type, left.view(I8), right)
    return sums + _widen(_pairs(abs(right), signed))


def _byte_dot(bits: int) -> ByteDot:
    return ByteDot(_dot_signed, signed=True) if bits == 8 else ByteDot.in_pairs(bits, _pairs, _widen)


def _dot_bytes(sums: Value, left: Value, right: Value) -> Value:
    return call("llvm.x86.avx512.vpdpbusd.256", sums.type, sums, right.view(I8), left.view(I8))


def _look_up(words: Value, table: bytes) -> Value:
    return call("llvm.x86.avx2.pshuf.b", I8 * 32, constants(I8, table * 2), words.view(I8)).view(I32)


AVX2 = Isa(
    "avx2",
    "x86_64",
    features=("avx2", "fma", "f16c", "bmi2", "popcnt"),
    byte_dot=_byte_dot,
    look_up=_look_up,
    round_to_f16=lambda floats: floats.to(F16).view(I16),
    widen_f16=lambda halves: halves.view(F16).to(F32),
)
AVX2_VNNI = replace(AVX2, name="avx2-vnni", features=(*AVX2.features, "avxvnni"), byte_dot=always(ByteDot(_dot_bytes)))
