"""Tiny random models against PyTorch, and the promise of the same bits."""

import numpy as np
import pytest
import torch
from models import identical, judge, judged_gradients, judged_loss, random_ids, relative_error, save_tiny, whole_error

from castiron import CastironError, Schedule, Trainer
from castiron.backends import Traits
from castiron.backends.host import HostBackend

MASKED = {"ids": random_ids(37, 1), "loss_mask": [0] * 20 + [1] * 10 + [0] * 7}
SAMPLES = [random_ids(11, 2), random_ids(101, 3), random_ids(300, 4), random_ids(2, 5), MASKED]


def stepped(source, samples=SAMPLES, batch_tokens=512, **options):
    trainer = Trainer(source, batch_tokens, **options)
    trainer.loss = trainer.step(samples)
    return trainer


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=False, hidden_size=56, head_dim=6)),
        ("gpt2", dict(n_embd=45, n_head=5, n_inner=77, activation_function="gelu")),
    ],
)
def test_every_gradient_matches_pytorch(tmp_path, monkeypatch, family, changes, device):
    monkeypatch.setattr(HostBackend, "traits", Traits(chunk_logits=1))  # So that the loss takes several chunks.
    model = judge(folder := save_tiny(tmp_path, family, **changes))
    trainer = stepped(folder, precision="f32", dropout=0, device=device, guard=True)
    assert trainer.loss == pytest.approx(judged_loss(model, SAMPLES).item(), rel=1e-6)
    got, want = trainer.gradients(), judged_gradients(model, SAMPLES)
    assert whole_error(got, want) < 1e-5
    assert all(relative_error(got[name], want[name]) < 1e-4 for name in want if "k_proj.bias" not in name)
    first, second = (trainer.plan.buffers[name] for name in ("logits0", "logits1"))
    assert first.shape[0] == 128 and first.last_use < second.first_use


@pytest.mark.parametrize("isa", ["", "generic"])
def test_bf16_is_as_close_as_autocast(tiny, monkeypatch, isa):
    monkeypatch.setenv("CASTIRON_ISA", isa)
    exact, autocast = (judged_gradients(judge(tiny), SAMPLES, each) for each in (False, True))
    assert whole_error(stepped(tiny, dropout=0, guard=True).gradients(), exact) < 1.25 * whole_error(autocast, exact)


@pytest.mark.parametrize(
    ("options", "judged"),
    [
        (dict(optimizer="sgd", lr=0.1, clip=None), torch.optim.SGD),
        (dict(optimizer="sgd", lr=0.1, momentum=0.9, weight_decay=0.05, clip=0.5), torch.optim.SGD),
        (dict(lr=1e-3, weight_decay=0.5, betas=(0.8, 0.95), schedule=Schedule(3, 8)), torch.optim.AdamW),
    ],
)
def test_ten_steps_follow_pytorch(llama, options, judged):
    trainer, model = Trainer(llama, 512, precision="f32", **options), judge(llama)
    decay, shared = (
        options.get("weight_decay", 0),
        {key: options[key] for key in ("momentum", "betas") if key in options},
    )
    optimizer = judged(
        [{"params": [each], "weight_decay": decay * (each.dim() == 2)} for each in model.parameters()], **shared
    )
    for step in range(1, 11):
        optimizer.zero_grad()
        (loss := judged_loss(model, SAMPLES[step % 2 :])).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.get("clip", 1.0) or np.inf)
        for group in optimizer.param_groups:
            group["lr"] = trainer.lr(step)
        optimizer.step()
        assert trainer.step(SAMPLES[step % 2 :]) == pytest.approx(loss.item(), rel=1e-5)
        assert trainer.gradient_norm == pytest.approx(norm.item(), rel=1e-4)
    assert (
        whole_error(trainer.weights(), {name: each.detach().numpy() for name, each in model.named_parameters()}) < 1e-5
    )


def test_the_schedule_warms_up_and_decays():
    assert [Schedule(2, 6).share(step) for step in (1, 2, 4, 6, 9)] == pytest.approx([0.5, 1, 0.55, 0.1, 0.1])
    assert Schedule(0).share(1000) == 1


@pytest.mark.parametrize("options", [{}, dict(precision="f32"), dict(lora_rank=4)], ids=str)
def test_threads_and_recomputation_change_no_bit(tiny, options):
    results = []
    for machine in (dict(threads=1, recompute=False), dict(threads=3, recompute=True), dict(threads=8)):
        trainer = stepped(tiny, dropout=0.1, lr=0.01, **options, **machine)
        results.append((trainer.step(SAMPLES), trainer.gradients(), trainer.weights()))
    for loss, gradients, weights in results[1:]:
        assert loss == results[0][0] and identical(gradients, results[0][1]) and identical(weights, results[0][2])


def test_accumulation_gives_the_same_gradient_and_the_same_masks(gpt2):
    together, accumulated = (stepped(gpt2, SAMPLES[:2], size, precision="f32") for size in (112, 101))
    assert accumulated.loss == pytest.approx(together.loss, rel=1e-7)
    assert whole_error(accumulated.gradients(), together.gradients()) < 1e-6


def test_packed_samples_do_not_see_each_other(tiny):
    trainer, second = Trainer(tiny, 512), SAMPLES[2]
    alone = trainer.evaluate([second])
    for first in (random_ids(11, 7), random_ids(11, 8), random_ids(70, 9)):
        counts = len(first) - 1, len(second) - 1
        both = np.average([trainer.evaluate([first]), alone], weights=counts)
        assert trainer.evaluate([first, second]) == pytest.approx(both, rel=1e-12)


def test_evaluation_has_no_dropout_and_changes_nothing(gpt2):
    trainer = stepped(gpt2, precision="f32", lr=0)
    weights, gradients = trainer.weights(), trainer.gradients()
    assert trainer.evaluate(SAMPLES) == pytest.approx(judged_loss(judge(gpt2), SAMPLES).item(), rel=1e-6)
    assert identical(trainer.weights(), weights) and identical(trainer.gradients(), gradients) and trainer.steps == 1


def test_samples_with_nothing_to_predict_are_counted(llama):
    empty = [[], [5], {"ids": [1, 2, 3], "loss_mask": [1, 0, 0]}]
    trainer = stepped(llama, [*empty, SAMPLES[0]])
    assert (trainer.loss, trainer.empty_samples) == (stepped(llama, SAMPLES[:1]).loss, 3)
    with pytest.raises(CastironError, match="No sample has a token to predict"):
        trainer.step(empty)


def test_updates_far_below_bf16s_precision_still_count(llama):
    trainer, name = Trainer(llama, 512, lr=1e-6), "model.layers.0.mlp.up_proj.weight"
    before = trainer.weights()[name]
    for _ in range(3):
        trainer.step(SAMPLES)
    assert np.median(abs(trainer.weights()[name] - before)) == pytest.approx(3e-6, rel=0.02)


def test_a_loss_that_is_not_finite_stops_before_the_weights(llama):
    trainer = stepped(llama)
    trainer.program.write("layers.1.mlp_up_w", np.full(64, 1e38), 3)
    before = trainer.weights()
    with pytest.raises(CastironError, match="Step 2 has a loss of nan"):
        trainer.step(SAMPLES)
    assert identical(trainer.weights(), before) and trainer.steps == 1


def test_a_config_alone_trains_from_random_weights(edited):
    (folder := edited()).joinpath("model.safetensors").unlink()
    with pytest.raises(CastironError, match="ask for random weights"):
        Trainer(folder)
    trainer, other = (Trainer(folder, 512, random_weights=True, lr=3e-3, seed=seed) for seed in (0, 1))
    weights = trainer.weights()
    assert weights["model.embed_tokens.weight"].std() == pytest.approx(0.02, rel=0.05)
    assert (weights["model.norm.weight"] == 1).all() and not identical(weights, other.weights())
    losses = [trainer.step(SAMPLES[:2]) for _ in range(30)]
    assert losses[0] == pytest.approx(np.log(203), rel=0.02) and losses[-1] < losses[0] / 2


def test_the_budget_picks_micro_batches_and_then_recomputation(llama):
    def planned(memory):
        trainer = Trainer(llama, 1024, context=256, memory=memory, device="reference")
        assert trainer.plan.total_bytes <= (memory or np.inf)
        return trainer.plan.total_bytes, (trainer.micro_batch_tokens, trainer.recompute)

    seen, (size, choice) = [], planned(None)
    with pytest.raises(CastironError, match=r"needs at least .* MiB .* budget is .* Raise memory"):
        while True:
            seen.append(choice)
            size, choice = planned(size - 1)
    assert seen == [(1024, False), (512, False), (256, False), (256, True)]


def test_without_a_stated_context_its_limit_shrinks_last(llama):
    least = Trainer(llama, 1024, recompute=True, device="reference").plan.total_bytes
    assert Trainer(llama, 1024, memory=least, device="reference").context == 1024
    assert Trainer(llama, 1024, memory=least - 1, device="reference").context == 512


def test_the_plan_is_tight_and_a_tied_weight_has_one_gradient(tiny):
    plan = Trainer(tiny, 512, device="reference").plan
    assert len(plan.regions["transient"]) <= 1.1 * plan.largest_live_set
    assert "token_embedding.grad" in plan.buffers and "lm_head.grad" not in plan.buffers
    assert plan.buffers["layers.0.mlp_act_out.again"].first_use > plan.buffers["layers.1.residual2"].first_use


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([[1, 2], [1, 203]], "Sample 1 holds the id 203"),
        ([random_ids(513)], "513 tokens, and the context holds 512"),
        ([1, 2, 3], "Sample 0 must be a list of token ids"),
        (["text"], "Sample 0 must be"),
        ([{"ids": [1, 2], "mask": [1, 1]}], "Sample 0 must be"),
        ([{"ids": [1, 2], "loss_mask": [1]}], "loss_mask of sample 0"),
        ([{"ids": [1, 2], "loss_mask": [-100, 2]}], "a 0 or a 1"),
        (None, "list of samples"),
    ],
)
def test_bad_samples_are_refused(llama, samples, message):
    with pytest.raises(CastironError, match=message):
        Trainer(llama, 512, device="reference").step(samples)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(precision="f16"), "precision must be bf16 or f32"),
        (dict(lr=-1), "lr must be"),
        (dict(lr=None), "lr must be"),
        (dict(memory="lots"), "such as 6G"),
        (dict(weights="q8_0"), "weights is for LoRA"),
        (dict(momentum=0.9), "momentum is for sgd"),
        (dict(lora_rank=4, lora_targets=["qproj"]), "'qproj'.*self_attn.q_proj"),
        (dict(context=2000), "context must be.* to 1,024"),
        (dict(learning_rate=1), "no option 'learning_rate'"),
    ],
)
def test_bad_options_are_refused(llama, options, message):
    with pytest.raises(CastironError, match=message):
        Trainer(llama, **options)
