import contextlib
import json
import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from models import judge, random_ids

import castiron
from castiron import CastironError
from castiron.backends import Traits
from castiron.backends.host import HostBackend

SAMPLED = dict(temperature=1.0, seed=7, ignore_eos=True)
PROMPTS = [random_ids(length, seed) for seed, length in enumerate([1, 7, 63, 64, 130, 257, 20, 300])]


@pytest.fixture(scope="module")
def model(llama):
    return castiron.load(llama)


@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_greedy_tokens_match_transformers(llama, model, penalty):
    prompt = PROMPTS[2]
    theirs = judge(llama).generate(torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=penalty)
    assert model.generate(prompt, 30, repetition_penalty=penalty).tokens == theirs[0, len(prompt) :].tolist()


@pytest.mark.parametrize("isa", ["", "generic"])
@pytest.mark.parametrize("weights", ["f32", "bf16", "q8_0"])
def test_the_same_bits_for_any_threads_chunks_and_companions(llama, monkeypatch, weights, isa):
    monkeypatch.setenv("CASTIRON_ISA", isa)

    def load(**options):
        return castiron.load(llama, weights=weights, prefix_cache=False, **options)

    ids, alone = random_ids(600), load(threads=1)
    logits, completions = alone.logits(ids), [alone.generate(prompt, 12, **SAMPLED) for prompt in PROMPTS]
    for options in (dict(threads=2, chunk_tokens=1), dict(threads=3, chunk_tokens=7), dict(threads=8, max_batch=600)):
        other = load(**options)
        assert np.array_equal(other.logits(ids), logits)
        assert other.generate_batch(PROMPTS, 12, **SAMPLED) == completions
    decoded = completions[5]
    again = alone.generate(PROMPTS[5] + decoded.tokens[:-1], 1, **SAMPLED)
    assert (again.tokens[0], again.logprobs[0]) == (decoded.tokens[-1], decoded.logprobs[-1])


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_requests_that_run_short_of_pages_take_turns(llama, model, prefix_cache):
    tight = castiron.load(llama, context=448, max_batch=5, prefix_cache=prefix_cache, guard=True)
    settings = SAMPLED | dict(max_tokens=100, frequency_penalty=0.3, repetition_penalty=1.1)
    prompts = [*PROMPTS, PROMPTS[4], PROMPTS[4][:128]]
    assert tight.generate_batch(prompts, **settings) == [model.generate(prompt, **settings) for prompt in prompts]


def test_a_warm_cache_skips_work_and_changes_nothing(llama):
    warm, cold = castiron.load(llama), castiron.load(llama, prefix_cache=False)
    steps, run = [], warm.program.run
    warm.program.run = lambda sizes: (steps.append(max(sizes.values())), run(sizes))
    text = random_ids(200)
    for prompt, computed in [(text, 200), (text[:128], 64), (text + text, 208), ([5, *text[1:]], 200)]:
        steps.clear()
        assert warm.generate(prompt, 5, speculate=False, **SAMPLED) == cold.generate(prompt, 5, **SAMPLED)
        assert steps == [computed, 1, 1, 1, 1]


def test_draws_follow_the_distribution(model):
    prompt, draws = PROMPTS[1], 3000
    scores = model.logits(prompt)[-1].astype(np.float64)
    best = np.argsort(-scores)[:6]
    expected = np.exp(scores[best] / 0.8) / np.exp(scores[best] / 0.8).sum() * draws
    tokens = [model.generate(prompt, 1, 0.8, seed, top_k=6).tokens[0] for seed in range(draws)]
    counts = np.bincount(tokens, minlength=len(scores))[best]
    assert counts.sum() == draws
    assert ((counts - expected) ** 2 / expected).sum() < 20.5  # Chi-squared, five degrees, one in a thousand.


def test_seeds_repeat_and_are_otherwise_fresh(model):
    def tokens(seed):
        return tuple(model.generate([5], 20, 1.0, seed, ignore_eos=True).tokens)

    assert tokens(2**40) == tokens(2**40)
    assert len({tokens(seed) for seed in (0, 2**40, -1, None, None)}) == 5


def test_logprobs_are_the_logits_own(model):
    done = model.generate(PROMPTS[1], 5, **SAMPLED)
    logprobs = torch.tensor(model.logits(PROMPTS[1] + done.tokens)[6:-1]).log_softmax(1)
    np.testing.assert_allclose(done.logprobs, logprobs[range(5), done.tokens], atol=1e-5)


def test_any_end_id_stops(edited, model):
    free = model.generate(PROMPTS[1], 10, **SAMPLED).tokens
    for in_config, in_generation_config in [(free[3], 0), (0, [1, free[3]])]:
        folder = edited(eos_token_id=in_config)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": in_generation_config}))
        done = castiron.load(folder).generate(PROMPTS[1], 10, 1.0, 7)
        assert (done.tokens, done.finish_reason) == (free[:4], "stop")


def test_the_generation_config_gives_the_defaults(edited, model):
    folder, settings = edited(), dict(temperature=0.6, top_k=9, top_p=0.9, min_p=0.05, repetition_penalty=1.2)
    (folder / "generation_config.json").write_text(json.dumps(settings | {"do_sample": True}))
    assert castiron.load(folder).generate([5], 20, seed=1) == model.generate([5], 20, seed=1, **settings)


def test_the_context_is_a_hard_limit(llama):
    model = castiron.load(llama, context=70, guard=True)
    for length, new in [(60, 10), (70, 0)]:
        done = model.generate(random_ids(length), ignore_eos=True)
        assert (len(done.tokens), done.finish_reason) == (new, "length")
    assert model.logits(np.array(random_ids(70))).shape == (70, 203)
    for call in (model.generate, model.stream, model.logits):
        with pytest.raises(CastironError, match="has 71 tokens, and the context holds 70"):
            call(random_ids(71))


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "empty"),
        ([1, 203], {}, "id 203"),
        ([-1], {}, "id -1"),
        ([1.5], {}, "token ids"),
        ([[1, 2]], {}, "flat list"),
        ("text", {}, "tokenizer.json"),
        ([1], dict(temperature=-1), "temperature"),
        ([1], dict(temperature=float("nan")), "temperature"),
        ([1], dict(top_p=1.5), "top_p"),
        ([1], dict(max_tokens=-1), "max_tokens"),
        ([1], dict(topk=3), "no sampling setting 'topk'"),
    ],
)
def test_bad_requests_are_refused_and_do_no_harm(model, prompt, settings, message):
    with pytest.raises(CastironError, match=message):
        model.generate_batch([[1], prompt], **settings)
    assert len(model.generate([1], 3, ignore_eos=True).tokens) == 3


def test_an_interrupted_request_gives_up_its_place(llama):
    model = castiron.load(llama, max_batch=1, chunk_tokens=64)

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(model.stream(PROMPTS[7], ignore_eos=True, on_progress=interrupt))
    progress = []
    list(model.stream(PROMPTS[4], 3, on_progress=lambda *counts: progress.append(counts)))
    assert progress == [(64, 130), (128, 130), (130, 130)]


def test_python_threads_may_share_a_model(model):
    def answer(prompt):
        return model.generate(prompt, 40, **SAMPLED)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, PROMPTS * 3)) == [answer(prompt) for prompt in PROMPTS] * 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_model_works_after_a_fork(llama):
    model, fork = castiron.load(llama, threads=3), multiprocessing.get_context("fork")
    expected, results = model.generate(PROMPTS[4], 9, **SAMPLED), fork.Queue()
    child = fork.Process(target=lambda: results.put(model.generate(PROMPTS[4], 9, **SAMPLED)))
    with model.engine._lock:  # As if another thread were in mid-step.
        child.start()
    assert results.get(timeout=60) == expected
    child.join()


def test_workers_sleep_when_idle_and_end_with_their_model(llama):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before, model = threads(), castiron.load(llama, threads=4)
    workers = threads() - before
    model.generate([1], 3)
    for _ in range(600):
        if asleep := all(psutil.Process(worker).status() == psutil.STATUS_SLEEPING for worker in workers):
            break
        time.sleep(0.1)
    assert len(workers) == 3 and asleep
    del model
    assert not workers & threads()


def test_prompts_that_start_alike_and_arrive_together_share_pages_safely(llama):
    model, start = castiron.load(llama), random_ids(64)
    prompts = [start + random_ids(60, 1), start + random_ids(6, 2)]
    alone = castiron.load(llama, prefix_cache=False)
    assert model.generate_batch(prompts, 50, **SAMPLED) == [alone.generate(each, 50, **SAMPLED) for each in prompts]


def test_ctrl_c_on_any_line_of_a_step_does_no_harm(llama):
    model = castiron.load(llama, context=128, max_batch=2)
    prompts = [random_ids(63), random_ids(62, 1), random_ids(125, 2)]
    expected, countdown = model.generate_batch(prompts, 3, **SAMPLED), 0

    def interrupt(frame, event, argument):
        nonlocal countdown
        if frame.f_code.co_filename.endswith(("pages.py", "scheduler.py")):
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt
            return interrupt
        return None

    for lines in range(1, 700, 3):
        countdown = lines
        sys.settrace(interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            model.generate_batch(prompts, 3, **SAMPLED)
        sys.settrace(None)
        assert model.generate_batch(prompts, 3, **SAMPLED) == expected


def test_a_stream_that_nobody_reads_waits_and_then_goes_on(llama):
    model, progress = castiron.load(llama, max_batch=1, chunk_tokens=200), []
    stream = model._follow([reader := model.prompter.reader(PROMPTS[1], 300, **SAMPLED)])
    next(stream)
    list(model.stream([5], 1, on_progress=lambda *counts: progress.append(counts)))
    assert len(progress) < 20
    list(stream)
    assert reader.completion == model.generate(PROMPTS[1], 300, **SAMPLED)


@pytest.mark.parametrize("pool", [dict(cache_tokens=2048), dict(cache_tokens=320, context=256, chunk_tokens=50)])
def test_running_a_step_ahead_changes_no_token(edited, monkeypatch, pool):
    """As a GPU does. Requests end at their limits, at end tokens, and by giving up their pages."""
    llama = edited(eos_token_id=[2, 7, 11])
    prompts = [random_ids(length, length) for length in (1, 63, 64, 130, 5, 63, 129)]
    settings = dict(max_tokens=90, temperature=1.5, repetition_penalty=1.3, frequency_penalty=0.2, seed=3)
    waiting = castiron.load(llama).generate_batch(prompts, **settings)
    assert {each.finish_reason for each in waiting} == {"stop", "length"}
    monkeypatch.setattr(HostBackend, "traits", Traits(queued=True))
    model = castiron.load(llama, max_batch=4, **pool)
    assert [model.generate_batch(prompts, **settings) for _ in range(2)] == [waiting, waiting]
