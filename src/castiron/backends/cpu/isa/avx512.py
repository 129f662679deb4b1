"""AVX-512 with VNNI and BF16: AMD from Zen 4, Intel from Cooper Lake."""

from castiron.backends.cpu.isa.base import Isa
from castiron.backends.cpu.llvm import BF16, F16, F32, I8, I16, I32, Value, call, constants


def _dot_bytes(sums: Value, left: Value, right: Value) -> Value:
    return call("llvm.x86.avx512.vpdpbusd.512", sums.type, sums, right.view(I8), left.view(I8))


def _dot_bf16(sums: Value, left: Value, right: Value) -> Value:
    return call("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, right.view(BF16), left.view(BF16))


def _look_up(words: Value, table: bytes) -> Value:
    return call("llvm.x86.avx512.pshuf.b.512", I8 * 64, constants(I8, table * 4), words.view(I8)).view(I32)


AVX512 = Isa(
    "avx512",
    features=("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "avx512bf16", "bmi2", "popcnt"),
    lanes=16,
    accumulators=24,
    dot_bytes=_dot_bytes,
    look_up=_look_up,
    dot_bf16=_dot_bf16,
    round_to_bf16=lambda floats: floats.to(BF16).view(I16),
    round_to_f16=lambda floats: floats.to(F16).view(I16),
    widen_f16=lambda halves: halves.view(F16).to(F32),
)
