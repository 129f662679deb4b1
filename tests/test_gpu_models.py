"""Whole models on a GPU or, where there is none, in Triton's interpreter."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import HAS_GPU
from models import (
    identical,
    judge,
    judged_gradients,
    judged_logits,
    judged_loss,
    random_ids,
    relative_error,
    save_tiny,
    whole_error,
)  # fmt: skip

import castiron
from castiron import Trainer
from castiron.backends.gpu.backend import GpuBackend
from castiron.generate.speculation.lookup import Lookup
from castiron.runtime.devices import open_backend
from castiron.train import batches

MASKED = {"ids": random_ids(37, 1), "loss_mask": [0] * 20 + [1] * 10 + [0] * 7}
SAMPLES = [random_ids(11, 2), random_ids(67, 3), random_ids(2, 5), MASKED]
LAYERS = 2 if HAS_GPU else 1  # The interpreter is slow.
AWKWARD = dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=False, hidden_size=56, head_dim=6)


def stepped(source, device="cuda", **options):
    trainer = Trainer(source, 256, device=device, **options)
    trainer.loss = trainer.step(SAMPLES)
    return trainer


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("gpt2"), "gpt2", n_layer=LAYERS)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("awkward"), "llama", num_hidden_layers=2, **AWKWARD)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Windows, two RoPEs, and norms on heads that are no power of two."""
    kinds = dict(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    return save_tiny(tmp_path_factory.mktemp("gemma"), "gemma3_text", num_attention_heads=4, head_dim=24, **kinds)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=16)


@pytest.fixture(
    params=[*(pytest.param(each, marks=pytest.mark.gpu) for each in ("llama", "qwen3")), "gpt2", "awkward", "gemma"]
)
def model(request):
    return request.getfixturevalue(request.param)


def test_logits_and_greedy_tokens_match_transformers(model):
    ids, loaded = random_ids(70), castiron.load(model, "cuda", guard=True, context=128)
    done = loaded.generate(ids, 3, ignore_eos=True)
    want = judged_logits(model, ids + done.tokens)
    assert done.tokens == want[69:-1].argmax(1).tolist()
    assert relative_error(loaded.logits(ids[:9]), want[:9]) < 1e-5


@pytest.mark.parametrize("weights", ["bf16", "q8_0", "q4_0"])
def test_narrow_weights_lose_no_more_than_on_the_cpu(llama, weights):
    ids = random_ids(20)
    exact = judged_logits(llama, ids)
    on_gpu, on_cpu = (castiron.load(llama, device, weights).logits(ids) for device in ("cuda", "cpu"))
    assert relative_error(on_gpu, exact) < 1.2 * relative_error(on_cpu, exact)


def test_every_gradient_matches_pytorch(model, monkeypatch):
    monkeypatch.setattr(GpuBackend, "traits", GpuBackend.traits._replace(chunk_logits=1, row_multiple=32))
    monkeypatch.setattr(batches, "_FEWEST_CHUNK_ROWS", 64)  # So that one chunk is full, one padded and two empty.
    trainer = stepped(model, precision="f32", dropout=0, guard=True)
    assert trainer.loss == pytest.approx(judged_loss(judge(model), SAMPLES).item(), rel=1e-6)
    assert whole_error(trainer.gradients(), judged_gradients(judge(model), SAMPLES)) < 1e-5


def test_biases_get_their_gradients_within_attentions_own_kernel(tmp_path):
    source = save_tiny(tmp_path, "llama", num_hidden_layers=1, attention_bias=True, num_attention_heads=4)
    trainer = stepped(source, precision="f32", guard=True)
    got, want = trainer.gradients(), judged_gradients(judge(source), SAMPLES)
    assert all(relative_error(got[name], want[name]) < 1e-4 for name in want)
    assert not any(name.startswith(("layers.0.bq", "layers.0.bk", "layers.0.bv")) for name in trainer.plan.kernels)


def test_bf16_is_as_close_as_autocast(tiny):
    exact, autocast = (judged_gradients(judge(tiny), SAMPLES, each) for each in (False, True))
    assert whole_error(stepped(tiny, dropout=0, guard=True).gradients(), exact) < 1.25 * whole_error(autocast, exact)


@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [
        ("gpt2", dict(precision="f32"), 1e-4),
        pytest.param("gpt2", dict(lora_rank=4, recompute=True), 0.03, marks=pytest.mark.gpu),
        ("llama", dict(lora_rank=8, weights="q8_0", lora_dropout=0), 0.1),
    ],
)
def test_a_run_with_dropout_moves_between_the_devices(request, tmp_path, family, options, tolerance):
    """The masks are the same, so the next step's gradients are too."""
    # A key's bias has a gradient of zero, whose rounding noise AdamW would blow up with its usual epsilon.
    first = stepped(request.getfixturevalue(family), "cpu", dropout=0.2, lr=0.01, epsilon=1e-5, **options)
    first.save(tmp_path / "first")
    second = Trainer.resume(tmp_path / "first", device="cuda")
    assert identical(first.weights(), second.weights())
    assert second.step(SAMPLES) == pytest.approx(first.step(SAMPLES), rel=tolerance / 10)
    assert whole_error(second.gradients(), first.gradients()) < tolerance
    assert whole_error(second.weights(), first.weights()) < tolerance
    second.save(tmp_path / "second")
    third = Trainer.resume(tmp_path / "second", device="cpu")
    assert identical(third.weights(), second.weights()) and third.steps == 2


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, dict(lora_rank=8)])
def test_training_gives_the_same_bits_again_and_with_recomputation(tiny, options):
    results = []
    for recompute in (False, False, True):
        trainer = stepped(tiny, dropout=0.1, lr=0.01, recompute=recompute, **options)
        for _ in range(3):  # Launched, recorded, replayed.
            trainer.step(SAMPLES)
        results.append(trainer.weights())
    assert identical(results[0], results[1]) and identical(results[0], results[2])


@pytest.mark.gpu
def test_a_batch_that_runs_ahead_draws_what_the_cpu_draws(llama):
    prompts = [random_ids(length, length) for length in (1, 70, 300, 5, 129)]
    settings = dict(max_tokens=80, temperature=0.8, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.2, seed=3)
    on_gpu, again, on_cpu = (
        castiron.load(llama, device, max_batch=3, context=512).generate_batch(prompts, **settings)
        for device in ("cuda", "cuda", "cpu")
    )
    assert on_gpu == again and [each.tokens for each in on_gpu] == [each.tokens for each in on_cpu]
    assert np.allclose(on_gpu[2].logprobs, on_cpu[2].logprobs, atol=1e-4)


def test_the_same_request_gives_the_same_bits_again(awkward):
    model, prompt = castiron.load(awkward, "cuda"), random_ids(70)
    first, *others = (model.generate(prompt, 2, temperature=1, seed=1) for _ in range(3))
    assert others == [first, first]


@pytest.mark.gpu
def test_threads_and_models_share_a_gpu(llama, gpt2):
    models = [castiron.load(each, "cuda") for each in (llama, gpt2)]
    jobs = [(models[index % 2], random_ids(5 + 9 * index, index)) for index in range(6)]
    alone = [model.generate(prompt, 30).tokens for model, prompt in jobs]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda job: job[0].generate(job[1], 30).tokens, jobs)) == alone


@pytest.mark.gpu
def test_a_dropped_model_gives_its_memory_back(edited):
    source = edited(max_position_embeddings=2**24)
    total = open_backend("cuda", 1).capacity().total
    for _ in range(5):  # Each takes a quarter: a token's keys and values are 512 bytes.
        model = castiron.load(source, "cuda", context=64, cache_tokens=total // 4 // 512)
        assert len(model.generate([1, 2, 3], 3, ignore_eos=True).tokens) == 3


def test_logits_that_are_not_finite_are_an_error(awkward):
    model = castiron.load(awkward, "cuda")
    model.program.write("final_gamma", np.full(56, np.nan))
    for temperature in (0, 1):
        with pytest.raises(castiron.CastironError, match="not finite"):
            model.generate([1, 2], 3, temperature, top_k=5, top_p=0.5)


def test_guesses_and_scores_follow_the_cpu(llama):
    settings = dict(max_tokens=6, frequency_penalty=0.1, top_logprobs=1, score_prompt=True, ignore_eos=True)
    plain = castiron.load(llama, "cpu", "f32").generate([9, 4, 7], speculate=False, **settings)
    model, rows = castiron.load(llama, "cuda", "f32", 64, max_batch=4), []
    run, model.program.run = model.program.run, lambda sizes: (rows.append(max(sizes.values())), run(sizes))
    with pytest.MonkeyPatch.context() as patch:  # One guess that is right, and one that is not.
        patch.setattr(Lookup, "guesses", lambda self: iter([(plain.tokens[len(self._tokens) - 3], 1), (0, 1)]))
        done = model.generate([9, 4, 7], speculate=True, **settings)
    assert (done.tokens, rows) == (plain.tokens, [3, 3, 3, 1])
    np.testing.assert_allclose(done.prompt_logprobs + done.logprobs, plain.prompt_logprobs + plain.logprobs, atol=1e-4)
