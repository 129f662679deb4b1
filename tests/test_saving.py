import errno
import os
import shutil
from pathlib import Path

import pytest
from models import identical, judge, random_ids, whole_error

import castiron
from castiron import CastironError, Schedule, Trainer
from castiron.checkpoints.writing import PendingTensor
from castiron.train import folder as run_folder

SAMPLES = [random_ids(33, 1), random_ids(90, 2), random_ids(70, 3)]


def trained(source, steps, **options):
    trainer = Trainer(source, 128, dropout=0.1, lr=0.01, seed=5, **options)
    for _ in range(steps):
        trainer.step(SAMPLES)
    return trainer


def test_transformers_loads_exactly_what_was_trained(tiny, tmp_path):
    trainer = trained(tiny, 2)
    trainer.save(tmp_path)
    assert identical(
        trainer.weights(), {name: each.detach().numpy() for name, each in judge(tmp_path).named_parameters()}
    )


@pytest.mark.parametrize(
    "options",
    [dict(schedule=Schedule(1, 4)), dict(optimizer="sgd", momentum=0.9), dict(lora_rank=4, weights="q8_0")],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(tiny, tmp_path, options):
    first = trained(tiny, 2, **options)
    first.notes["mine"] = [1]
    first.save(tmp_path / "saved")
    moved = shutil.move(tmp_path / "saved", tmp_path / "moved")
    resumed = Trainer.resume(moved, threads=3, recompute=True)
    assert (resumed.steps, resumed.notes) == (2, {"mine": [1]})
    for _ in range(2):
        assert resumed.step(SAMPLES) == first.step(SAMPLES)
    assert identical(resumed.weights(), first.weights())
    resumed.save(moved)
    assert len(list(moved.glob("training/state-*"))) == 1 and Trainer.resume(moved).steps == 4


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), SystemExit("killed")], ids=repr)
def test_a_save_that_stops_anywhere_leaves_a_whole_checkpoint(llama, tmp_path, monkeypatch, failure):
    trainer, sync = trained(llama, 1), os.fsync
    trainer.save(tmp_path)
    history = {1: trainer.weights()}
    for allowed in range(100):
        trainer.step(SAMPLES)
        history[trainer.steps], calls = trainer.weights(), iter(range(allowed))

        def failing(descriptor, calls=calls):
            if next(calls, None) is None:
                raise failure
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            try:
                trainer.save(tmp_path)
                break
            except (CastironError, SystemExit) as error:
                assert isinstance(error, SystemExit) or "No space left" in str(error)
        resumed = Trainer.resume(tmp_path)
        assert identical(resumed.weights(), history[resumed.steps])
        resumed.step(SAMPLES)
        assert resumed.steps not in history or identical(resumed.weights(), history[resumed.steps])
    assert allowed > 6 and len(list(tmp_path.glob("training/*"))) == 2


def test_other_work_is_never_overwritten_unasked(llama, edited, tmp_path):
    out, adapter = tmp_path / "out", trained(llama, 1, lora_rank=4)
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(CastironError, match="holds other work"):
        adapter.save(out)
    adapter.save(out, overwrite=True)
    full = trained(source := edited(), 1)
    with pytest.raises(CastironError, match="holds other work"):
        full.save(out)
    full.save(out, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine" and identical(Trainer.resume(out).weights(), full.weights())
    with pytest.raises(CastironError, match="the model that is being trained"):
        full.save(source, overwrite=True)


def test_a_branch_of_a_run_does_not_replace_a_later_checkpoint(llama, tmp_path):
    trainer = trained(llama, 1)
    trainer.save(tmp_path / "early")
    trainer.step(SAMPLES)
    trainer.save(tmp_path / "late")
    with pytest.raises(CastironError, match="holds other work"):
        Trainer.resume(tmp_path / "early").save(tmp_path / "late")


def test_overwriting_leaves_the_old_model_or_the_new_one(llama, gpt2, tmp_path, monkeypatch):
    judge(llama).save_pretrained(tmp_path, max_shard_size="100KB")
    trainer, expected = trained(gpt2, 1, lora_rank=2), castiron.load(llama).logits([1, 2])

    def fail_at_the_weights(suffix=""):
        return {"weight": PendingTensor((1,), lambda: os.close(-1))} if not suffix else {}

    with monkeypatch.context() as patch, pytest.raises(CastironError, match="intact"):
        patch.setattr(trainer._tensors, "pending", fail_at_the_weights)
        trainer.save(tmp_path, overwrite=True)
    assert (castiron.load(tmp_path).logits([1, 2]) == expected).all()
    trainer.save(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.glob("*.safetensors*")] == ["adapter_model.safetensors"]


def test_a_save_needs_nothing_from_its_source(edited, tmp_path):
    source = edited()
    (source / "chat_template.jinja").write_text("{{ messages }}")
    trainer = trained(source, 1)
    shutil.rmtree(source)
    trainer.save(tmp_path / "out")
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == "{{ messages }}"


def test_two_runs_cannot_write_to_one_folder(llama, tmp_path):
    with run_folder.RunFolder(tmp_path).held(), pytest.raises(CastironError, match="Another run is writing"):
        trained(llama, 1).save(tmp_path)


def test_an_adapter_does_not_resume_on_another_base(edited, llama, tmp_path):
    trained(base := edited(), 1, lora_rank=2).save(tmp_path / "adapter")
    trained(llama, 1).save(base, overwrite=True)
    with pytest.raises(CastironError, match="base model has changed"):
        Trainer.resume(tmp_path / "adapter")


def test_what_cannot_resume_says_why(llama, tmp_path, monkeypatch):
    with pytest.raises(CastironError, match=r"holds no checkpoint.*give it as the model"):
        Trainer.resume(llama)
    with monkeypatch.context() as patch:
        patch.setattr(run_folder, "FORMAT_VERSION", 2)
        trained(llama, 1).save(tmp_path)
    with pytest.raises(CastironError, match="format 2, from a newer Castiron"):
        Trainer.resume(tmp_path)
    (state,) = tmp_path.glob("training/state-*")
    state.write_bytes(state.read_bytes()[:-10])
    with pytest.raises(CastironError, match=f"{state.name} is cut short"):
        Trainer.resume(tmp_path)


def test_a_checkpoint_of_format_1_still_resumes():
    """Both folders were written by Castiron 0.1: a tiny random GPT-2 after two steps, and after one more."""
    stored = Path(__file__).parent / "stored" / "format1"
    trainer = Trainer.resume(stored / "step2")
    trainer.step([[1, 2, 3, 4, 5, 6, 7], [9, 8, 7]])
    assert whole_error(trainer.weights(), Trainer(stored / "step3").weights()) < 1e-5
