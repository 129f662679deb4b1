"""AVX2 with FMA: Intel from Haswell, AMD from Zen. With AVX-VNNI: Intel from Alder Lake."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from castiron.backends.cpu.isa.base import ByteDot, Isa, always
from castiron.backends.cpu.llvm import F16, F32, I8, I16, I32, Value, call, constants, invoke


def _pairs(unsigned: Value, signed: Value) -> Value:
    """Sums of two products of bytes, which saturate at 16 bits."""
    return call("llvm.x86.avx2.pmadd.ub.sw", I16 * 16, unsigned.view(I8), signed.view(I8))


def _widen(pairs: Value) -> Value:
    return call("llvm.x86.avx2.pmadd.wd", I32 * 8, pairs, pairs.type(1))


def _in_order(sums: Value) -> Value:
    """No instruction. Without it, LLVM starts all of a tile's products at once, and spills most of them."""
    return invoke('asm sideeffect "", "=v,0"', sums.type, sums)


def paired_dot(pairs: Callable[[Value, Value], Value], widen: Callable[[Value], Value], bits: int) -> ByteDot:
    """Without VNNI. Small codes leave room to add several steps in 16 bits."""
    if bits == 8:
        return ByteDot(lambda sums, left, right: _in_order(sums + widen(pairs(right, left))), paired=True)
    return ByteDot(lambda sums, left, right: _in_order(sums + pairs(right, left)), most_steps=128 >> bits, widen=widen)


def _dot_bytes(sums: Value, left: Value, right: Value) -> Value:
    return call("llvm.x86.avx512.vpdpbusd.256", sums.type, sums, right.view(I8), left.view(I8))


def _look_up(words: Value, table: bytes) -> Value:
    return call("llvm.x86.avx2.pshuf.b", I8 * 32, constants(I8, table * 2), words.view(I8)).view(I32)


AVX2 = Isa(
    "avx2",
    "x86_64",
    features=("avx2", "fma", "f16c", "bmi2", "popcnt"),
    byte_dot=partial(paired_dot, _pairs, _widen),
    look_up=_look_up,
    round_to_f16=lambda floats: floats.to(F16).view(I16),
    widen_f16=lambda halves: halves.view(F16).to(F32),
)
AVX2_VNNI = replace(AVX2, name="avx2-vnni", features=(*AVX2.features, "avxvnni"), byte_dot=always(ByteDot(_dot_bytes)))
