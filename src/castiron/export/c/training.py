"""The exported functions that train, each on one sample as `Trainer.step` would."""

from castiron.backends.cpu.llvm import (
    ADDRESS,
    F32,
    F64,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    clamp,
    leave,
    loop,
    when,
)
from castiron.export.c.handle import Error, Exports, Handle, Word, is_null, refuse
from castiron.export.c.layout import Part
from castiron.ir.graph import STEP
from castiron.models.buffers import CONTEXT, TOKENS
from castiron.passes.backward import ZERO
from castiron.passes.optimizer import GRADIENT_NORM, MEASURE, STEPS_DONE, UPDATE
from castiron.primitives.dropout import SAMPLE_BITS
from castiron.runtime.compile import EVALUATE
from castiron.train.batches import loss_chunks


def _is_finite(number: Value) -> Value:
    return (number - number).eq(0.0)


def _is_rate(lr: Value) -> Value:
    return _is_finite(lr) & (lr >= 0.0)


class Training:
    def __init__(self, exports: Exports, part: Part, seed: int) -> None:
        self._exports, self._part, self._seed, compiled = exports, part, seed, part.compiled
        self._context, vocab = compiled.bounds[CONTEXT], compiled.plan.buffers["token_embedding"].shape[0]
        self._chunks = loss_chunks(compiled.bounds[TOKENS], vocab, compiled.backend.traits)

    def define(self) -> None:
        exports, part = self._exports, self._part
        with exports.method("zero_gradients") as (handle, _):
            handle.run(ZERO)
            handle.words[Word.SAMPLES] = 0
        with exports.method("forward", ADDRESS, I32, ADDRESS) as (handle, (tokens, count, loss)):
            self._pass(handle, EVALUATE, Pointer(tokens, I32), count.to(I64), Pointer(loss, F32))
        with exports.method("backward", ADDRESS, I32, I32, ADDRESS) as (handle, (tokens, count, predicted, loss)):
            refuse((predicted < 1) | (handle.words[Word.SAMPLES] >= 1 << SAMPLE_BITS), Error.ARGUMENT)
            handle.buffer(part, "loss_scale")[0] = (1.0 / predicted.to(F64)).to(F32)
            self._pass(handle, STEP, Pointer(tokens, I32), count.to(I64), Pointer(loss, F32))
        with exports.method("update", F32) as (handle, (lr,)):
            refuse(~_is_rate(lr), Error.ARGUMENT)
            handle.run(MEASURE)
            refuse(~_is_finite(handle.buffer(part, GRADIENT_NORM)[0]), Error.NOT_FINITE)
            handle.buffer(part, "lr")[0] = lr
            handle.run(UPDATE)
            handle.words[Word.PACKED] = handle.words[Word.FED] = 0  # The cache came from the old weights.
        with exports.method("train_step", ADDRESS, I32, F32, ADDRESS) as (handle, (tokens, count, lr, loss)):
            refuse(~_is_rate(lr), Error.ARGUMENT)
            exports.check_tokens(Pointer(tokens, I32), count.to(I64), 2, self._context)
            exports.call("zero_gradients", handle)
            code = exports.call("backward", handle, tokens, count, count - 1, loss)
            with when(code.ne(0)):
                leave(code)
            leave(exports.call("update", handle, lr))

    def _pass(self, handle: Handle, segment: str, tokens: Pointer, count: Value, loss: Pointer) -> None:
        part, suffix = self._part, "" if segment == STEP else f".{segment}"
        self._exports.check_tokens(tokens, count, 2, self._context)
        handle.resize(part, TOKENS, count)
        handle.fill(part, "token_ids", count, tokens.__getitem__)
        handle.fill(part, "positions", count, lambda row: row)
        handle.fill(part, "lengths", count, lambda _: count)
        handle.fill(part, "samples", count, lambda _: handle.words[Word.SAMPLES])
        key = handle.buffer(part, "dropout_key")
        key.cast(I64)[0], key[2] = self._seed, handle.buffer(part, STEPS_DONE)[0].to(I32)
        sizes = []
        for index, (dim, bound) in enumerate(self._chunks.items()):
            sizes.append(rows := clamp(count - 1 - index * bound, 0, bound))
            handle.resize(part, dim, rows)
            handle.fill(part, f"loss_rows{index}", rows, I64(index * bound).__add__)
            handle.fill(part, f"targets{index}", rows, (tokens + (index * bound + 1)).__getitem__)
        handle.run(segment)
        handle.words[Word.SAMPLES] += segment == STEP

        total = Variable(F64(0))
        for index, rows in enumerate(sizes):
            for row in loop(rows):
                total.value += handle.buffer(part, f"losses{index}{suffix}")[row].to(F64)
        with when(~is_null(loss)):
            loss[0] = (total.value / (count - 1).to(F64)).to(F32)
        refuse(~_is_finite(total.value), Error.NOT_FINITE)
