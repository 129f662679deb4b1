"""Formulas, conversions and products on Triton's values."""

from collections.abc import Sequence
from functools import partial

from castiron.backends.gpu.instructions import rough_sigmoid, sigmoid
from castiron.backends.gpu.source import Term, Value, split, tl
from castiron.backends.gpu.target import Target
from castiron.formats.bf16 import round_to_bf16
from castiron.ir.dtypes import BF16, F16, F32, I32, I64, U8, U16, DType
from castiron.ir.formula import OPERATORS, Formula, Operations, trace

NEVER = -1e30  # A score that loses to every other. Unlike minus infinity, it gives no NaN.

ELEMENTS = {F32: tl.float32, F16: tl.float16, BF16: tl.bfloat16, I32: tl.int32}
_SPELLINGS = {F32: "fp32", F16: "fp16", BF16: "bf16", I32: "i32", I64: "i64", U8: "i8", U16: "i16"}

TRITON: Operations = {
    **OPERATORS,
    "truediv": tl.div_rn,  # The operator is approximate, which would change a block format's codes.
    "exp": tl.exp,
    "log": tl.log,
    "sin": tl.sin,
    "cos": tl.cos,
    "erf": tl.erf,
    "sqrt": tl.sqrt_rn,
    "sigmoid": sigmoid,
    "maximum": lambda a, b: tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL),
    "where": tl.where,
    "to_word": lambda x: as_word(x.to(tl.int32)),
    "to_float": lambda word: word.to(tl.int32, bitcast=True).to(tl.float32),
    "bits_of": lambda x: as_word(x),
    "from_bits": lambda word: word.to(tl.float32, bitcast=True),
}


def pointer_to(dtype: DType) -> str:
    """As a signature spells it. Block formats go by bytes."""
    return "*" + _SPELLINGS.get(dtype, "i8")


def as_word(value: Value) -> Value:
    return value.to(tl.uint32, bitcast=True)


def evaluate(formula: Formula, *arguments: Term, operations: Operations = TRITON) -> list[Value]:
    wide: dict[tuple[Term, Term], Value] = {}  # One instruction gives both halves of a product of words.

    def high_product(a: Value, b: Term) -> Value:
        wide[a, b] = a.to(tl.uint64) * b
        return (wide[a, b] >> 32).to(tl.uint32)

    def multiply(a: Term, b: Term) -> Term:
        return wide[a, b].to(tl.uint32) if (a, b) in wide else operations["mul"](a, b)

    results = formula.evaluate({**operations, "high_product": high_product, "mul": multiply}, *arguments)
    return [each if isinstance(each, Value) else tl.full([], each, tl.float32) for each in results]


def evaluate_for(target: Target, dtype: DType, formula: Formula, *arguments: Term) -> list[Value]:
    """Results that will be rounded to bf16 can take short cuts: in an epilogue, these are most of a kernel's time.

    Products are fused into sums here, not by the compiler, so that a formula gives the same bits in every kernel.
    """
    if dtype != BF16 or any(step[0] in ("to_word", "bits_of") for step in formula.steps):
        return evaluate(formula, *arguments)
    factors: dict[Term, tuple[Term, Term]] = {}

    def multiply(a: Term, b: Term) -> Term:
        factors[product := a * b] = a, b
        return product

    def add(a: Term, b: Term) -> Term:
        return tl.fma(*factors[b], a) if b in factors else tl.fma(*factors[a], b) if a in factors else a + b

    def subtract(a: Term, b: Term) -> Term:
        return tl.fma(-factors[b][0], factors[b][1], a) if b in factors else a - b

    quick: Operations = {"mul": multiply, "add": add, "sub": subtract, "sigmoid": partial(rough_sigmoid, target)}
    return evaluate(formula, *arguments, operations={**TRITON, **quick})


def narrow(target: Target, floats: Value, dtype: DType) -> Value:
    if dtype == BF16 and target.interpreted:  # Its own conversion truncates.
        return evaluate(trace(round_to_bf16, 1), floats)[0].to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return floats if dtype == F32 else floats.to(ELEMENTS[dtype])


def widen(target: Target, stored: Value, dtype: DType) -> Value:
    if dtype == BF16 and target.interpreted:
        return (stored.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return stored if dtype == F32 else stored.to(tl.float32)


def convert(target: Target, stored: Value, old: DType, new: DType) -> Value:
    return stored if old == new else narrow(target, widen(target, stored, old), new)


def dot(target: Target, dtype: DType, left: Value, right: Value, sums: Value | None = None) -> Value:
    """Of two matrices in `dtype`, with f32 sums. Six bf16 products give the precision of f32, and sooner."""
    if target.interpreted:
        return tl.dot(widen(target, left, dtype), widen(target, right, dtype), acc=sums, input_precision="ieee")
    return tl.dot(left, right, acc=sums, input_precision="bf16x6" if dtype == F32 else None)


def interleave(values: Sequence[Value]) -> Value:
    """A power of two of values, along new last axes that count in their order."""
    return values[0] if len(values) == 1 else tl.join(interleave(values[::2]), interleave(values[1::2]))


def deinterleave(values: Value, shape: list[int], count: int) -> list[Value]:
    """Takes apart a last axis of `count`."""
    if count == 1:
        return [tl.reshape(values, shape)]
    evens, odds = (deinterleave(each, shape, count // 2) for each in split(tl.reshape(values, [*shape, count // 2, 2])))
    return [each for pair in zip(evens, odds, strict=True) for each in pair]
