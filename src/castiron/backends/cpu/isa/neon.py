"""AArch64 with dot products: Cortex-A76, Graviton 2 and Apple's M1 on. With i8mm and BF16: Graviton 3 and M2 on.

A vector of eight lanes is two registers.
"""

from dataclasses import replace

from castiron.backends.cpu.isa.base import ByteDot, Dot, Isa, always
from castiron.backends.cpu.llvm import BF16, F16, F32, I8, I16, I32, Type, Value, call, constants, join


def _halves(words: Value) -> list[Value]:
    return [words.shuffle(range(first, first + 4)) for first in (0, 4)]


def _dot(name: str, element: Type) -> Dot:
    def dot(sums: Value, left: Value, right: Value) -> Value:
        parts = zip(*map(_halves, (sums, left, right)), strict=True)
        return join(
            [call(f"llvm.aarch64.neon.{name}", s.type, s, b.view(element), a.view(element)) for s, a, b in parts]
        )

    return dot


def _look_up(words: Value, table: bytes) -> Value:
    found = [
        call("llvm.aarch64.neon.tbl1.v16i8", I8 * 16, constants(I8, table), each.view(I8)) for each in _halves(words)
    ]
    return join(found).view(I32)


NEON = Isa(
    "neon",
    "aarch64",
    features=("dotprod",),
    byte_dot=lambda bits: ByteDot(
        _dot("sdot.v4i32.v16i8", I8), signed=bits == 8
    ),  # Small codes are signed as they are.
    look_up=_look_up,
    round_to_f16=lambda floats: floats.to(F16).view(I16),
    widen_f16=lambda halves: halves.view(F16).to(F32),
)
NEON_BF16 = replace(
    NEON,
    name="neon-bf16",
    features=(*NEON.features, "i8mm", "bf16"),
    byte_dot=always(ByteDot(_dot("usdot.v4i32.v16i8", I8))),
    dot_bf16=_dot("bfdot.v4f32.v8bf16", BF16),
    round_to_bf16=lambda floats: floats.to(BF16).view(I16),
)
