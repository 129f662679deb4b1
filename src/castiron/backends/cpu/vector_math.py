"""Formulas on vectors, and the passage between f32 and the types that memory holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from castiron.backends.cpu import llvm
from castiron.backends.cpu.isa import GENERIC, Isa
from castiron.backends.cpu.llvm import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Operand,
    Type,
    Value,
    fma,
    join,
    maximum,
    minimum,
    select,
)
from castiron.formats.bf16 import round_to_bf16
from castiron.ir import dtypes
from castiron.ir.dtypes import DType
from castiron.ir.formula import OPERATORS, Formula, Operations, trace

LOG2_E = math.log2(math.e)
NEVER = -math.inf  # A score that gets no weight.

# Minimax fits of 2^x on [-1/2, 1/2] that are exact at 0, with relative errors of 1e-7 and 1e-4.
_EXP2_FINE = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)
_EXP2_COARSE = (1.0, 0.693282928, 0.242210969, 0.0550089309)
# Abramowitz and Stegun 7.1.26, with an absolute error of 1.5e-7.
_ERF_SLOPE, _ERF = 0.3275911, (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_ROOT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.type(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def exp2(x: Value, *, coarse: bool = False) -> Value:
    """2^x for x up to 127, and exactly 0 from -127 down. `coarse` is enough for a result that is rounded to bf16."""
    x = maximum(-127.0, x)
    shifter = 1.5 * 2**23 + 127  # Adding this leaves round(x), biased as an exponent, in the lowest bits.
    shifted = x + shifter
    fraction = x - (shifted - shifter)
    return _polynomial(fraction, _EXP2_COARSE if coarse else _EXP2_FINE) * (shifted.view(I32) << 23).view(F32)


def exp(x: Value) -> Value:
    return exp2(minimum(127.0, x * LOG2_E))


def _erf(x: Value) -> Value:
    magnitude = 1.0 - _polynomial(1.0 / fma(abs(x), _ERF_SLOPE, 1.0), _ERF) * exp(-(x * x))
    return llvm.intrinsic("copysign", magnitude, x)


def _log(x: Value) -> Value:
    """Of 2^e m with m near 1: e log(2) + 2 atanh((m - 1) / (m + 1))."""
    tiny = x < 2.0**-126
    bits = select(tiny, x * 2.0**24, x).view(I32)
    exponent = (bits - _ROOT_HALF_BITS).shift_signed(23)
    mantissa = (bits - (exponent << 23)).view(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * _polynomial(ratio * ratio, [2 / power for power in range(1, 11, 2)])
    result = fma(exponent.to(F32) - select(tiny, 24.0, 0.0), math.log(2), series)
    return select((x > 0.0) & (x < math.inf), result, select(x.eq(0.0), -math.inf, select(x < 0.0, math.nan, x)))


def _sine(x: Value, phase: float) -> Value:
    """sin(x + phase pi). Whole half-turns come off in f64, which keeps what is left exact up to 2^29 or so."""
    turns = x.to(F64) / math.pi + phase
    whole = llvm.intrinsic("rint", turns)
    angle = ((turns - whole) * math.pi).to(F32)
    sine = angle * _polynomial(angle * angle, [(-1) ** term / math.factorial(2 * term + 1) for term in range(7)])
    return select(llvm.intrinsic("rint", whole * 0.5).eq(whole * 0.5), sine, -sine)


def _high_product(a: Value, b: Operand) -> Value:
    return (a.to(I64, signed=False) * a.type(b).to(I64, signed=False) >> 32).to(I32)


_OPERATIONS: Operations = {
    **OPERATORS,
    "exp": exp,
    "log": _log,
    "sin": lambda x: _sine(x, 0.0),
    "cos": lambda x: _sine(x, 0.5),
    "erf": _erf,
    "sqrt": lambda x: llvm.intrinsic("sqrt", x),
    "sigmoid": lambda x: 1.0 / (1.0 + exp(-x)),
    "maximum": maximum,
    "where": select,
    "to_word": lambda x: x.to(I32),
    "to_float": lambda word: word.to(F32),
    "bits_of": lambda x: x.view(I32),
    "from_bits": lambda word: word.view(F32),
    "high_product": _high_product,
}


def evaluate(formula: Formula, *arguments: Value, isa: Isa = GENERIC) -> list[Value]:
    results = formula.evaluate({**_OPERATIONS, "look_up": isa.look_up}, *arguments)
    return [each if isinstance(each, Value) else arguments[0].type(each) for each in results]


def element_type(dtype: DType) -> Type:
    """What a pointer into such a buffer counts in: bytes, for a block format."""
    return F32 if dtype == dtypes.F32 else I8 if dtype.block > 1 else {1: I8, 2: I16, 4: I32, 8: I64}[dtype.nbytes(1)]


@dataclass(frozen=True)
class _Widened(Value):
    """Remembers its bf16 bits, so that a copy needs no rounding."""

    stored: Value


def widen(isa: Isa, stored: Value, dtype: DType) -> Value:
    if dtype == dtypes.BF16:
        floats = (stored.to(I32, signed=False) << 16).view(F32)
        return _Widened(floats.type, floats.name, stored)
    return isa.widen_f16(stored) if dtype == dtypes.F16 else stored


def narrow_all(isa: Isa, vectors: Sequence[Value], dtype: DType) -> Value:
    """As one long vector."""
    copied = all(isinstance(each, _Widened) for each in vectors)
    return join([narrow(isa, each, dtype) for each in vectors]) if copied else narrow(isa, join(vectors), dtype)


def narrow(isa: Isa, floats: Value, dtype: DType) -> Value:
    if dtype == dtypes.BF16 and isinstance(floats, _Widened):
        return floats.stored
    if dtype == dtypes.BF16:
        return isa.round_to_bf16(floats) if isa.round_to_bf16 else evaluate(trace(round_to_bf16, 1), floats)[0].to(I16)
    return isa.round_to_f16(floats) if dtype == dtypes.F16 else floats


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Turn a square of vectors, by repeated perfect shuffles."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [rows[i].interleave(rows[i + half], first, half) for i in range(half) for first in (0, half)]
    return list(rows)
