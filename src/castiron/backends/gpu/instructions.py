"""The table of primitives: single instructions that Triton has no word for, each with a portable stand-in."""

from castiron.backends.gpu.source import Value, argument, tl, when
from castiron.backends.gpu.target import Target

LOG2_E = 1.4426950408889634
RAISE = 2.0**15
HASTY = "hasty"  # An argument of every launch: whether the next one may start as soon as this one has.


def _ptx(text: str, constraints: str, operands: list[Value], result: Value, pure: bool = True) -> Value:
    return tl.inline_asm_elementwise(text, constraints, operands, result, pure, 1)


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


def rough_sigmoid(target: Target, x: Value) -> Value:
    """Within 2^-12 of the truth."""
    if not target.runs_ptx:
        return sigmoid(x)
    return tl.fma(_ptx("tanh.approx.f32 $0, $1;", "=f,f", [x * 0.5], tl.float32), 0.5, 0.5)


def raised_bytes(target: Target, word: Value) -> list[Value]:
    """Four unsigned bytes as floats, plus `RAISE`. Placed within that, a byte needs no conversion."""
    if not target.runs_ptx:
        return [(word >> shift & 0xFF).to(tl.float32) + RAISE for shift in range(0, 32, 8)]
    words = (_ptx(f"prmt.b32 $0, $1, 0x47000000, 0x74{byte}4;", "=r,r", [word], tl.uint32) for byte in range(4))
    return [each.to(tl.float32, bitcast=True) for each in words]


def byte_dot(target: Target, shorts: Value, word: Value, half: int, total: Value) -> Value:
    """Adds the products of one word's two 16-bit integers with the two unsigned bytes in a half of another."""
    if target.runs_ptx:
        return _ptx(f"dp2a.{('lo', 'hi')[half]}.s32.u32 $0, $1, $2, $3;", "=r,r,r,r", [shorts, word, total], tl.int32)
    shorts, word = (each.to(tl.int32, bitcast=True) for each in (shorts, word))
    return total + (shorts << 16 >> 16) * (word >> 16 * half & 0xFF) + (shorts >> 16) * (word >> 16 * half + 8 & 0xFF)


def pick_bytes(target: Target, low: Value, high: Value, picks: Value) -> Value:
    """Each of the lowest four nibbles of `picks` is the index of one of two words' eight bytes."""
    if target.runs_ptx:
        return _ptx("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, picks], tl.uint32)
    indices = [picks >> 4 * byte & 7 for byte in range(4)]
    found = [(tl.where(each < 4, low, high) >> each % 4 * 8 & 0xFF) << 8 * byte for byte, each in enumerate(indices)]
    return found[0] | found[1] | found[2] | found[3]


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
