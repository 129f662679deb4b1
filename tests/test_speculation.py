"""Guesses save steps and change nothing."""

import pytest
from models import SMOL, random_ids, save_tiny

import castiron
from castiron import CastironError
from castiron.backends import Traits
from castiron.backends.host import HostBackend
from castiron.generate.speculation import Speculator
from castiron.generate.speculation.lookup import Lookup
from castiron.generate.speculation.payoff import Payoff, StepCost
from castiron.models.buffers import TOKENS

PROMPTS = [random_ids(5) * 12, [9], random_ids(130, 1), random_ids(31, 2) * 2, random_ids(5) * 14]
SETTINGS = [
    {},
    dict(temperature=0.25, seed=3, top_k=4),
    dict(temperature=0.1, seed=4, repetition_penalty=0.7, frequency_penalty=0.05, presence_penalty=-0.5),
    dict(top_logprobs=2, score_prompt=True, frequency_penalty=0.02),
]


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(Speculator, "note_time", lambda *arguments: None)


@pytest.fixture
def reckless(monkeypatch):
    """Takes far more guesses than pay."""
    monkeypatch.setattr(Payoff, "takes", lambda self, chance, cost=1: chance > 0.003)


def count_rows(model):
    rows, run = [], model.program.run
    model.program.run = lambda sizes: (rows.append(sizes[TOKENS]), run(sizes))
    return rows


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("draft", [None, "itself", "another"])
@pytest.mark.parametrize("pool", [dict(cache_tokens=2048), dict(cache_tokens=320, chunk_tokens=20, max_batch=4)])
def test_guesses_change_no_token_and_no_logprob(edited, gpt2, reckless, monkeypatch, draft, pool, queued):
    source = edited(eos_token_id=[2, 7])
    plain = castiron.load(source, context=200, prefix_cache=False)
    monkeypatch.setattr(HostBackend, "traits", Traits(queued=queued))
    model = castiron.load(source, context=200, draft={"itself": source, "another": gpt2}.get(draft), guard=True, **pool)
    rows = count_rows(model)
    for settings in SETTINGS:
        expected = [plain.generate(each, 90, speculate=False, **settings) for each in PROMPTS]
        assert model.generate_batch(PROMPTS, 90, **settings) == expected
        rows.clear()
        assert model.generate(PROMPTS[0], 90, **settings) == expected[0]
        assert len(expected[0].tokens) < 9 or max(rows[4:]) > 1
    model.engine.step_for((), lambda: True)
    assert model.engine.scheduler.pool.free == model.engine.scheduler.pool.size


@pytest.mark.parametrize("settings", [{}, dict(temperature=1.0, seed=1)])
def test_a_perfect_draft_is_always_right(llama, reckless, monkeypatch, settings):
    monkeypatch.setattr(Lookup, "guesses", lambda self: iter(()))
    model = castiron.load(llama, draft=llama)
    rows = count_rows(model)
    model.generate([9], 200, ignore_eos=True, **settings)
    assert sum(rows) == 200 and len(rows) < 16


def test_guessing_backs_off_where_it_misses(llama, tmp_path):
    draft = save_tiny(tmp_path, "llama", num_hidden_layers=1, hidden_size=32, intermediate_size=32)
    model = castiron.load(llama, draft=draft)
    rows = count_rows(model)
    model.generate([9], 600, 5.0, 1, ignore_eos=True, top_k=20)
    assert sum(rows[100:]) < 1.1 * len(rows[100:]) and max(rows[:5]) > 1


def test_a_draft_with_a_short_context_rests_beyond_it(llama, edited, reckless):
    model = castiron.load(llama, draft=edited(max_position_embeddings=70), guard=True)
    assert model.generate(PROMPTS[0], 40) == model.generate(PROMPTS[0], 40, speculate=False)


def test_a_draft_must_share_the_vocabulary(llama, tmp_path):
    with pytest.raises(CastironError, match="another vocabulary"):
        castiron.load(llama, draft=save_tiny(tmp_path, "llama", vocab_size=99))
    with pytest.raises(CastironError, match="another vocabulary"):
        castiron.load(SMOL, draft="openai-community/gpt2")


def test_copying_takes_few_steps_and_still_ends_at_a_stop_string():
    model = castiron.load(SMOL, weights="q8_0", context=512)
    line = "The first wall, raised by fishermen with stone that they dragged down from the headland, stood for years.\n"
    rows = count_rows(model)
    done = model.generate(line * 3, 60, stop="stood for")
    assert done.text == line[: line.index("stood for")] and len(rows) < len(done.tokens) / 2
    assert done == model.generate(line * 3, 60, stop="stood for", speculate=False)


@pytest.mark.parametrize("base", [3, 16])
def test_the_cost_of_a_row_is_learned_while_the_machine_drifts(base):
    cost = StepCost()
    for step in range(300):
        rows = 1 + step % 3 * 2
        cost.note(1, rows, (base + rows) * (1 + step / 300) * 1e-3)
    assert cost.base == pytest.approx(base, rel=0.15)
