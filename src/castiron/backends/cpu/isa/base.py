"""An instruction set as the kernels see it. The defaults use no special instruction and are right on any CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from castiron.backends.cpu.llvm import F32, I8, I16, I32, Value, select

Dot = Callable[[Value, Value, Value], Value]  # (sums, left, right), where each 32-bit lane is one sum.


class ByteDot(NamedTuple):
    """Adds four products of signed left bytes and right codes to each lane."""

    step: Dot
    signed: bool = False  # It takes whole bytes as signed, so their top bits are flipped first.
    paired: bool = False  # Two neighbouring products must fit an i16, so two left bytes must not add to beyond 128.
    most_steps: int = 0  # If set, its sums are pairs of i16, which `widen` must join after so many steps.
    widen: Callable[[Value], Value] = lambda sums: sums


def always(dot: ByteDot) -> Callable[[int], ByteDot]:
    return lambda bits: dot


def _dot_bytes(sums: Value, left: Value, right: Value) -> Value:
    # Written as two products of 16-bit pairs, which LLVM knows how to map to most CPUs.
    lanes = 2 * sums.type.lanes
    for shift in (8, 0):
        products = (left.view(I16) << shift).shift_signed(8).to(I32) * (right.view(I16) << shift >> 8).to(I32)
        sums = sums + (products.shuffle(range(0, lanes, 2)) + products.shuffle(range(1, lanes, 2)))
    return sums


def _look_up(words: Value, table: bytes) -> Value:
    indices = words.view(I8)
    choices = [indices.type(each) for each in table]
    for bit in (1, 2, 4, 8):
        choices = [select((indices & bit).eq(0), *pair) for pair in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0].view(I32)


def _widen_f16(halves: Value) -> Value:
    bits = halves.to(I32, signed=False)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude < 0x7C00, I32(112 << 23), I32(224 << 23))
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    return (select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).view(F32)


def _round_to_f16(floats: Value) -> Value:
    magnitude = abs(floats)
    bits = magnitude.view(I32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (magnitude + 0.5).view(I32) - (126 << 23)  # The addition rounds to a multiple of 2^-24.
    beyond = select(floats.eq(floats), I32(0x7C00), I32(0x7E00))
    rounded = select(magnitude < 2.0**-14, subnormal, select(magnitude < 65520.0, normal, beyond))
    return (rounded | floats.view(I32) >> 16 & 0x8000).to(I16)


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str = ""  # As LLVM's triples start. Empty for any.
    features: tuple[str, ...] = ()  # What the CPU must have, as LLVM spells it.
    slow_with: tuple[str, ...] = ()  # Features that mark a CPU on which the next best is faster.
    lanes: int = 8  # Of 32 bits.
    accumulators: int = 12  # Vector registers that a tile may fill with sums.
    panel_vectors: int = 2  # A weight panel's rows, in vectors.
    byte_dot: Callable[[int], ByteDot] = always(ByteDot(_dot_bytes))  # noqa: RUF009  For codes of so many bits.
    look_up: Callable[[Value, bytes], Value] = _look_up
    dot_bf16: Dot | None = None  # Two products.
    round_to_bf16: Callable[[Value], Value] | None = None  # 16-bit floats travel as i16.
    round_to_f16: Callable[[Value], Value] = _round_to_f16
    widen_f16: Callable[[Value], Value] = _widen_f16

    @property
    def panel_rows(self) -> int:
        return self.panel_vectors * self.lanes


GENERIC = Isa("generic")
