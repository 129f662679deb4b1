"""The scheduler and the page pool, with a stand-in for the cache that remembers whose text each slot holds."""

from hypothesis import given, settings
from hypothesis import strategies as st

from castiron.generate.pages import PagePool
from castiron.generate.request import Request
from castiron.generate.scheduler import Scheduler
from castiron.primitives import PAGE_TOKENS

PAGES = 6
# Which of two texts the prompt starts, its length, the tokens to generate, and the step at which its caller leaves.
REQUESTS = st.tuples(st.integers(0, 1), st.integers(1, 280), st.integers(1, 100), st.none() | st.integers(0, 50))


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(REQUESTS, min_size=1, max_size=8), st.integers(1, 4), st.integers(1, 300), st.booleans())
def test_every_request_sees_its_own_text_and_all_pages_come_back(drawn, seats, step_tokens, remember):
    scheduler = Scheduler(PagePool(PAGES, remember), seats, step_tokens, step_outputs=3)
    leaving = {Request([text] * length, length + new): step for text, length, new, step in drawn}
    scheduler.waiting.extend(leaving)
    cache, step = {}, 0
    while chunks := scheduler.schedule():
        for index, chunk in enumerate(chunks):  # Guesses that never come true.
            if chunk.outputs and (room := scheduler.room_to_guess(chunk.request)) and step % 2:
                chunks[index] = scheduler.with_guesses(chunk, [9] * room)
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= step_tokens
        assert sum(chunk.outputs for chunk in chunks) <= 3
        assert len({chunk.request.seat for chunk in chunks}) == len(chunks)
        for chunk in chunks:
            tokens, pages = [*chunk.request.tokens, *chunk.guesses], chunk.request.pages
            for index in range(chunk.start // PAGE_TOKENS, (chunk.stop - 1) // PAGE_TOKENS + 1):
                cache[pages[index]] = tokens[: min(chunk.stop, (index + 1) * PAGE_TOKENS)]
        for chunk in chunks:
            request, stop = chunk.request, chunk.stop - len(chunk.guesses)
            for index, page in enumerate(request.pages[: -(-stop // PAGE_TOKENS)]):
                assert cache[page][:stop] == request.tokens[: min(stop, (index + 1) * PAGE_TOKENS)]
            scheduler.advance(request, stop)
            request.tokens += [len(request.tokens) % 2] * bool(chunk.outputs)
            if len(request.tokens) == request.limit:
                request.finish_reason = "length"
        for request in [each for each, last_step in leaving.items() if last_step == step]:
            request.finish_reason = "cancelled"
        for request in [each for each in (*scheduler.running, *scheduler.waiting) if each.finish_reason]:
            scheduler.remove(request)
        step += 1
    assert all(request.finish_reason for request in leaving)
    assert (scheduler.pool.free, scheduler.running) == (PAGES, [])


def test_prompts_are_read_in_chunks_beside_decoding_and_only_once():
    scheduler = Scheduler(PagePool(20, remember=True), seats=4, step_tokens=100, step_outputs=4)
    scheduler.waiting.extend([Request([0], 99), Request([1] * 140, 999), Request([1] * 140, 999)])
    steps = []
    for _ in range(3):
        steps.append([(chunk.start, chunk.stop) for chunk in (scheduler.schedule())])
        for request, (_, stop) in zip(scheduler.running, steps[-1], strict=True):
            scheduler.advance(request, stop)
            request.tokens += [5] * (stop == len(request.tokens))
    assert steps == [[(0, 1), (0, 99)], [(1, 2), (99, 140)], [(2, 3), (140, 141), (128, 140)]]
