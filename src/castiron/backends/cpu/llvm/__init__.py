"""A small typed language over LLVM IR, so that a kernel reads like its algorithm."""

from castiron.backends.cpu.llvm.control import (
    entry_point,
    function,
    leave,
    loop,
    repeat_while,
    specialize,
    subroutine,
    vectors,
    when,
)
from castiron.backends.cpu.llvm.memory import CACHE_LINE, Pointer, Variable, stack, table, text
from castiron.backends.cpu.llvm.module import Module
from castiron.backends.cpu.llvm.values import (
    ADDRESS,
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    VOID,
    Index,
    Operand,
    Type,
    Value,
    call,
    ceil_div,
    clamp,
    constants,
    first_lanes,
    fma,
    instruction,
    intrinsic,
    invoke,
    join,
    maximum,
    minimum,
    select,
)

__all__ = [
    "ADDRESS", "BF16", "BOOL", "CACHE_LINE", "F16", "F32", "F64",
    "I8", "I16", "I32", "I64", "VOID", "Index", "Module",
    "Operand", "Pointer", "Type", "Value", "Variable", "call", "ceil_div", "clamp", "constants", "entry_point",
    "first_lanes", "fma", "function", "instruction", "intrinsic", "invoke", "join", "leave", "loop", "maximum",
    "minimum", "repeat_while", "select", "specialize", "stack", "subroutine", "table", "text", "vectors", "when",
]  # fmt: skip
