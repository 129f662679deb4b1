"""AVX2 with FMA: Intel from Haswell, AMD from Zen."""

from castiron.backends.cpu.isa.base import Isa
from castiron.backends.cpu.llvm import F16, F32, I8, I16, I32, Value, call, constants


def _look_up(words: Value, table: bytes) -> Value:
    return call("llvm.x86.avx2.pshuf.b", I8 * 32, constants(I8, table * 2), words.view(I8)).view(I32)


AVX2 = Isa(
    "avx2",
    features=("avx2", "fma", "f16c", "bmi2", "popcnt"),
    look_up=_look_up,
    round_to_f16=lambda floats: floats.to(F16).view(I16),
    widen_f16=lambda halves: halves.view(F16).to(F32),
)
