"""`capture`, `castiron check` and the graph as JSON."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from models import FURTHER, SMOL, random_ids, relative_error, save_tiny

import castiron
from castiron import CastironError, formats
from castiron.backends.cpu.backend import NativeProgram
from castiron.cli import castiron as command
from castiron.report.graph_json import read_graph
from castiron.report.plan import as_json
from castiron.runtime.program import Program

IDS = random_ids(70)
STORED = Path(__file__).parent / "stored" / "graph1"


@pytest.mark.parametrize("family", ["llama", "gpt2", *FURTHER])
def test_attentions_and_hidden_states_match_transformers(tmp_path, family):
    folder = save_tiny(tmp_path, family)
    judge = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        theirs = judge(torch.tensor([IDS]), output_attentions=True, output_hidden_states=True)
    expected = {f"layers.{index}.attn_probs": each for index, each in enumerate(theirs.attentions)}
    expected |= {f"layers.{index}.input": each for index, each in enumerate(theirs.hidden_states[:-1])}
    expected |= {"final_output": theirs.hidden_states[-1], "logits": theirs.logits}
    for name, values in castiron.load(folder, chunk_tokens=32).capture(IDS, expected).items():
        assert values.shape == expected[name].shape[1:] and relative_error(values, expected[name][0].numpy()) < 1e-4


@pytest.mark.parametrize("weights", ["f32", "bf16", "q4_0"])
def test_every_buffer_is_the_same_alone_as_with_the_others(llama, weights):
    model = castiron.load(llama, weights=weights)
    names = [f"layers.1.{name}" for name, each in model.plan.layers[1].buffers.items() if each.spec.role != "scratch"]
    together = model.capture(IDS, [*names, "logits", "layers.0.bq"])
    assert np.array_equal(together["logits"], model.logits(IDS)) and together["layers.0.bq"] is None
    assert all(np.array_equal(model.capture(IDS, [name])[name], together[name]) for name in names)
    layer, dtypes = {name[9:]: together[name] for name in names}, vars(model.plan.layers[1])
    for cache, source in [("k_cache", "k_rope"), ("v_cache", "v")]:
        by_head = layer[source].reshape(70, 2, 16).swapaxes(0, 1)
        assert np.array_equal(layer[cache], formats.rounded(by_head, dtypes[cache].spec.dtype))
    assert relative_error(layer["q"], layer["ln1_output"] @ layer["wq"].T) < 0.01
    assert np.array_equal(layer["q_rope"][0], layer["q"][0]) and not np.allclose(layer["q_rope"][1], layer["q"][1])


def test_a_capture_leaves_a_stream_alone(llama):
    model = castiron.load(llama)
    expected = model.generate(IDS, 9, speculate=False)
    stream = model._follow([reader := model.prompter.reader(IDS, 9, speculate=False)])
    for _ in stream:
        model.capture(IDS[::-1], ["layers.1.output"])
    assert reader.completion == expected


@pytest.mark.parametrize("names", [["layers.2.q"], ["layers.0.qq"], ["next_tokens"], [3], "logits"])
def test_wrong_names_are_explained(llama, names):
    with pytest.raises(CastironError, match=r"layers\.0\.attn_probs"):
        castiron.load(llama).capture(IDS, names)


def check(*arguments):
    command(["check", *map(str, arguments)], standalone_mode=False)


@pytest.mark.parametrize("options", [["--weights=q8_0"], ["--weights=bf16", "--context=9"], ["--device=reference"]])
def test_check_passes_a_sound_back_end(tiny, options, capsys):
    check(tiny, *options)
    assert "agree with the reference" in capsys.readouterr().out


def test_check_passes_a_real_model(capsys):
    check(SMOL, "--weights=q4_0", "--prompt=What is the capital of France?")
    assert "over 7 tokens" in capsys.readouterr().out


def test_check_passes_the_gpu(tmp_path, capsys):
    check(save_tiny(tmp_path, "llama", num_hidden_layers=1, hidden_size=56), "--device=cuda", "--context=7")
    assert "On GPU" in capsys.readouterr().out


def test_check_names_a_weight_with_one_misloaded_row(llama, monkeypatch):
    store = NativeProgram.store

    def spoil(self, name, values, first_row):
        values = values * (np.arange(len(values)) != 5)[:, None] if name == "layers.1.wv" else values
        store(self, name, values, first_row)

    monkeypatch.setattr(NativeProgram, "store", spoil)
    with pytest.raises(CastironError, match=r"diverges is layers\.1\.wv, from loading. In row 5 "):
        check(llama, "--weights=q8_0")


@pytest.mark.parametrize(("absorbing", "cause"), [(True, "its fused kernel"), (False, "rope of layers.0.q")])
def test_check_names_a_kernel_that_is_wrong_for_one_row(llama, monkeypatch, absorbing, cause):
    def spoil(self, sizes):
        for index, kernel in enumerate(self.compiled.schedule.kernels):
            self.executable.run(sizes, range(index, index + 1))
            is_target = "layers.0.q_rope" in kernel.writes and ("layers.0.q" in kernel.absorbed) == absorbing
            if is_target and max(sizes.values()) == 1:
                self.write("layers.0.q_rope", np.full((1, 128), 9))

    monkeypatch.setattr(Program, "run", spoil)
    with pytest.raises(CastironError, match=f"diverges is layers.0.q_rope, from {cause}.* row 74 "):
        check(llama)


@pytest.mark.parametrize(
    "make",
    [
        lambda source: castiron.load(source, weights="q8_0", guard=True),
        lambda source: castiron.load(source, "cuda", context=8),
        lambda source: castiron.Trainer(source, 64, dropout=0.1, recompute=True, weight_decay=0.1),
        lambda source: castiron.Trainer(source, 64, lora_rank=4, weights="q4_0", optimizer="sgd", momentum=0.9),
        lambda source: castiron.Trainer(source, 64, device="cuda", dropout=0.1),
    ],
)
def test_a_graph_loads_again_and_compiles_to_the_same_plan(tiny, tmp_path, make):
    owner, path = make(tiny), tmp_path / "graph.json"
    castiron.save_graph(owner, path)
    assert json.loads(json.dumps(as_json(castiron.load_graph(path)))) == json.loads(path.read_text())["plan"]
    assert read_graph(path).schedule.kernels == owner.program.compiled.schedule.kernels


def test_the_command_writes_a_graph_and_shows_it_again(llama, tmp_path, capsys):
    def plan(*arguments):
        command(["plan", *map(str, arguments)], standalone_mode=False)
        return json.loads(capsys.readouterr().out)["buffers"]

    graph, page = tmp_path / "graph.json", tmp_path / "plan.html"
    for options in ([], ["--train"]):
        assert plan(llama, "--json", "--graph", graph, *options) == plan(graph, "--json", "--html", page)
    assert "token_embedding.grad" in page.read_text()
    with pytest.raises(CastironError, match="--context is for a model"):
        plan(graph, "--context=5")
    with pytest.raises(CastironError, match="exists, and is not a graph"):
        plan(llama, "--graph", llama / "config.json")


@pytest.mark.parametrize("name", ["generation.json", "training.json"])
def test_graphs_of_version_1_still_open(name):
    stored, plan = json.loads((STORED / name).read_text()), castiron.load_graph(STORED / name)
    assert {each["name"] for each in stored["specs"]} <= plan.buffers.keys()
    assert len(plan.regions["weights"]) == stored["plan"]["regions"]["weights"]["bytes"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(version=2), "version 2"),
        (dict(format=None), "not a Castiron graph"),
        (dict(specs=[]), "not a valid graph"),
        (dict(bindings={}), "must be known"),
        (dict(formulas=[dict(name="f", arity=1, steps=[["os.system", 0]], results=[1])]), "has the step"),
    ],
)
def test_a_wrong_graph_is_explained(tmp_path, change, message):
    (tmp_path / "graph.json").write_text(json.dumps(json.loads((STORED / "generation.json").read_text()) | change))
    with pytest.raises(CastironError, match=message):
        castiron.load_graph(tmp_path / "graph.json")


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=200)
@given(st.randoms(use_true_random=False), st.sampled_from([None, -1, 0, 2**70, 1.5, "x", "tokens", [], {}, True]))
def test_a_damaged_graph_gives_a_plan_or_a_message(tmp_path, draw, value):
    place = document = json.loads((STORED / "generation.json").read_text())
    key = draw.choice(["specs", "nodes", "nodes", "formulas", "bindings"])
    while isinstance(place[key], list | dict) and place[key]:
        place = place[key]
        key = draw.choice(list(place if isinstance(place, dict) else range(len(place))))
    place[key] = value
    (tmp_path / "graph.json").write_text(json.dumps(document))
    try:
        assert castiron.load_graph(tmp_path / "graph.json").total_bytes > 0
    except CastironError as error:
        assert "not a valid graph" in str(error)
