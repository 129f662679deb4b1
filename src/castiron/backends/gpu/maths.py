"""The table of primitives: formulas, conversions and products on Triton's values."""

from collections.abc import Sequence

from castiron.backends.gpu.source import Term, Value, tl
from castiron.backends.gpu.target import Target
from castiron.formats.bf16 import round_to_bf16
from castiron.ir.dtypes import BF16, F16, F32, I32, DType
from castiron.ir.formula import OPERATORS, Formula, Operations, trace

LOG2_E = 1.4426950408889634
NEVER = -1e30  # A score that loses to every other. Unlike minus infinity, it gives no NaN.

ELEMENTS = {F32: tl.float32, F16: tl.float16, BF16: tl.bfloat16, I32: tl.int32}
ELEMENT_NAMES = {F32: "fp32", F16: "fp16", BF16: "bf16", I32: "i32"}  # As a signature spells them.

_TRITON: Operations = {
    **OPERATORS,
    "truediv": tl.div_rn,  # The operator is approximate, which would change a block format's codes.
    "exp": tl.exp,
    "erf": tl.erf,
    "sqrt": tl.sqrt_rn,
    "sigmoid": lambda x: 1.0 / (1.0 + tl.exp2(x * -LOG2_E)),
    "maximum": lambda a, b: tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL),
    "where": tl.where,
    "to_word": lambda x: as_word(x.to(tl.int32)),
    "to_float": lambda word: word.to(tl.int32, bitcast=True).to(tl.float32),
    "bits_of": lambda x: as_word(x),
    "from_bits": lambda word: word.to(tl.float32, bitcast=True),
    "high_product": tl.umulhi,
}


def as_word(value: Value) -> Value:
    return value.to(tl.uint32, bitcast=True)


def evaluate(formula: Formula, *arguments: Term, operations: Operations = _TRITON) -> list[Value]:
    results = formula.evaluate(operations, *arguments)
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

    def sigmoid(x: Value) -> Value:
        return tl.fma(_instruction("tanh.approx.f32 $0, $1;", "=f,f", x * 0.5, tl.float32), 0.5, 0.5)

    quick = {"sigmoid": sigmoid} if target.is_nvidia and not target.interpreted else {}
    return evaluate(formula, *arguments, operations={**_TRITON, "mul": multiply, "add": add, **quick})


def _instruction(text: str, constraints: str, operand: Value, result: Value, pure: bool = True) -> Value:
    return tl.inline_asm_elementwise(text, constraints, [operand], result, pure, 1)


def keep_branch(target: Target) -> None:
    """An instruction that does nothing, and stops the compiler from running both sides of the branch that it is in."""
    if target.is_nvidia and not target.interpreted:
        _instruction("mov.b32 $0, $1;", "=r,r", tl.program_id(0), tl.int32, pure=False)


def prefetch(target: Target, addresses: Value) -> None:
    """Bring their lines into the cache that all processors share."""
    if target.is_nvidia and not target.interpreted:
        _instruction("prefetch.global.L2 [$1]; // $0", "=r,l", addresses, tl.int32, pure=False)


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


def let_next_start() -> None:
    tl.extra.cuda.gdc_launch_dependents()


def await_earlier(target: Target) -> None:
    """Until this, a kernel may read only what no kernel writes, and may write nothing."""
    if target.overlaps_launches:
        tl.extra.cuda.gdc_wait()
