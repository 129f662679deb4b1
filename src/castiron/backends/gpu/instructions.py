"""The table of primitives: single instructions that Triton has no word for, each with a portable stand-in."""

from castiron.backends.gpu.source import Value, argument, tl, when
from castiron.backends.gpu.target import Target

LOG2_E = 1.4426950408889634
HASTY = "hasty"  # An argument of every launch: whether the next one may start as soon as this one has.

_BYTE_BIAS = 2.0**15 + 128


def _ptx(text: str, constraints: str, operands: list[Value], result: Value, pure: bool = True) -> Value:
    return tl.inline_asm_elementwise(text, constraints, operands, result, pure, 1)


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


def rough_sigmoid(target: Target, x: Value) -> Value:
    """Within 2^-12 of the truth."""
    if not target.runs_ptx:
        return sigmoid(x)
    return tl.fma(_ptx("tanh.approx.f32 $0, $1;", "=f,f", [x * 0.5], tl.float32), 0.5, 0.5)


def scaled_bytes(target: Target, word: Value, scale: Value) -> list[Value]:
    """Four signed bytes times a scale that fits an f16, exactly. Placed within 2^15, a byte needs no conversion."""
    biased = word ^ 0x80808080
    if not target.runs_ptx:
        return [((biased >> shift & 0xFF).to(tl.float32) - 128.0) * scale for shift in range(0, 32, 8)]
    words = (_ptx(f"prmt.b32 $0, $1, 0x47000000, 0x74{byte}4;", "=r,r", [biased], tl.uint32) for byte in range(4))
    return [tl.fma(each.to(tl.float32, bitcast=True), scale, scale * -_BYTE_BIAS) for each in words]


def byte_dot(target: Target, shorts: Value, word: Value, half: int, total: Value) -> Value:
    """Adds the products of one word's two 16-bit integers with the two bytes in a half of another."""
    if target.runs_ptx:
        return _ptx(f"dp2a.{('lo', 'hi')[half]}.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [shorts, word, total], tl.int32)
    shorts, word = (each.to(tl.int32, bitcast=True) for each in (shorts, word))
    first, second = (word << shift - 16 * half >> 24 for shift in (24, 16))
    return total + (shorts << 16 >> 16) * first + (shorts >> 16) * second


def keep_branch(target: Target) -> None:
    """Does nothing, and so stops the compiler from running both sides of the branch that it is in."""
    if target.runs_ptx:
        _ptx("mov.b32 $0, $1;", "=r,r", [tl.program_id(0)], tl.int32, pure=False)


def let_next_start(target: Target) -> None:
    if target.overlaps_launches:
        with when(argument(HASTY) > 0):
            tl.extra.cuda.gdc_launch_dependents()


def await_earlier(target: Target) -> None:
    """Until this, a program may read only what no kernel of its step writes, and may write nothing."""
    if target.overlaps_launches:
        tl.extra.cuda.gdc_wait()
