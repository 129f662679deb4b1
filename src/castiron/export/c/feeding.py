"""The exported functions that generate."""

from castiron.backends.cpu.llvm import ADDRESS, F32, I32, I64, VOID, Pointer, call, loop, minimum, when
from castiron.export.c.handle import Exports, Word, is_null
from castiron.export.c.launches import FEED, REPACK
from castiron.models.buffers import CONTEXT, OUTPUTS, TOKENS


def define_feeding(exports: Exports) -> None:
    """One sequence has the whole cache, so its seat and first row stay 0."""
    part = exports.layout.generation
    bounds, buffers = part.compiled.bounds, part.compiled.plan.buffers

    with exports.method("reset", result=VOID) as (handle, _):
        handle.words[Word.FED] = 0

    with exports.method("feed", ADDRESS, I32, ADDRESS) as (handle, arguments):
        tokens, count, logits = Pointer(arguments[0], I32), arguments[1].to(I64), Pointer(arguments[2], F32)
        fed = handle.words[Word.FED]
        exports.check_tokens(tokens, count, 1, bounds[CONTEXT] - fed)
        if exports.layout.training:
            with when(handle.words[Word.PACKED].eq(0)):
                handle.run(REPACK)
                handle.words[Word.PACKED] = 1
        handle.fill(part, "page_table", buffers["page_table"].shape[1], lambda page: page)
        for first in loop(0, count, bounds[TOKENS]):
            rows = minimum(count - first, bounds[TOKENS])
            handle.fill(part, "token_ids", rows, (tokens + first).__getitem__)
            handle.fill(part, "positions", rows, (fed + first).__add__)
            handle.buffer(part, "output_rows")[0] = (rows - 1).to(I32)
            handle.resize(part, TOKENS, rows)
            handle.resize(part, OUTPUTS, ((first + rows).eq(count) & ~is_null(logits)).to(I64))
            handle.run(FEED)
        handle.words[Word.FED] = fed + count
        with when(~is_null(logits)):
            call(
                "memcpy",
                ADDRESS,
                logits.address,
                handle.buffer(part, "logits").address,
                I64(4 * buffers["logits"].shape[1]),
            )
