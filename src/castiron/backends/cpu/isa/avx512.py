"""AVX-512: Intel's servers from Skylake, with VNNI from Cascade Lake. With BF16 too: AMD from Zen 4."""

from dataclasses import replace
from functools import partial

from castiron.backends.cpu.isa.avx2 import AVX2, paired_dot
from castiron.backends.cpu.isa.base import ByteDot, always
from castiron.backends.cpu.llvm import BF16, I8, I16, I32, Value, call, constants


def _pairs(unsigned: Value, signed: Value) -> Value:
    return call("llvm.x86.avx512.pmaddubs.w.512", I16 * 32, unsigned.view(I8), signed.view(I8))


def _widen(pairs: Value) -> Value:
    return call("llvm.x86.avx512.pmaddw.d.512", I32 * 16, pairs, pairs.type(1))


def _dot_bytes(sums: Value, left: Value, right: Value) -> Value:
    return call("llvm.x86.avx512.vpdpbusd.512", sums.type, sums, right.view(I8), left.view(I8))


def _dot_bf16(sums: Value, left: Value, right: Value) -> Value:
    return call("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, right.view(BF16), left.view(BF16))


def _look_up(words: Value, table: bytes) -> Value:
    return call("llvm.x86.avx512.pshuf.b.512", I8 * 64, constants(I8, table * 4), words.view(I8)).view(I32)


AVX512_BASE = replace(
    AVX2,
    name="avx512-base",
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    lanes=16,
    accumulators=24,
    byte_dot=partial(paired_dot, _pairs, _widen),
    look_up=_look_up,
)
AVX512_VNNI = replace(
    AVX512_BASE,
    name="avx512-vnni",
    features=(*AVX512_BASE.features, "avx512vnni"),
    byte_dot=always(ByteDot(_dot_bytes)),
)
AVX512 = replace(
    AVX512_VNNI,
    name="avx512",
    features=(*AVX512_VNNI.features, "avx512bf16"),
    slow_with=("amx-tile",),  # On Intel's cores the bf16 product has about half the rate of f32's.
    dot_bf16=_dot_bf16,
    round_to_bf16=lambda floats: floats.to(BF16).view(I16),
)
