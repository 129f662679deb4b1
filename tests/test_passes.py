from itertools import combinations

import numpy as np
import pytest
from cases import Case
from hypothesis import given, settings
from hypothesis import strategies as st
from models import save_tiny

import castiron
from castiron.backends.cpu.kernels import chain
from castiron.backends.reference import ReferenceBackend
from castiron.ir import functions
from castiron.ir.buffers import Role
from castiron.passes.offsets import Block, largest_live_set, pack
from castiron.primitives import Matmul, Normalize
from castiron.runtime.blueprint import Blueprint, LoadOptions
from castiron.runtime.devices import open_backend

seeded = settings(derandomize=True, deadline=None, database=None)


def plan_of(folder, **options):
    return Blueprint.read(folder, LoadOptions(**options)).compiled.plan


@seeded
@given(st.lists(st.tuples(st.integers(1, 1000), st.integers(0, 30), st.integers(0, 10)), max_size=60))
def test_blocks_that_live_together_never_overlap(drawn):
    blocks = [Block(size, first, first + span) for size, first, span in drawn]
    for (a, at_a), (b, at_b) in combinations(zip(blocks, pack(blocks), strict=True), 2):
        assert a.last < b.first or b.last < a.first or at_a + a.size <= at_b or at_b + b.size <= at_a


def test_the_largest_live_set_counts_both_ends():
    assert largest_live_set([Block(1, 0, 2), Block(10, 2, 3), Block(100, 4, 4), Block(5, 4, 9)]) == 105


def random_graph(recipe):
    case = Case()
    values = [case.rows("x", 24, [3, 14])]
    for kind, first, second, is_output in recipe:
        x = values[first % len(values)]
        alike = [each for each in values if each.shape == x.shape]
        operands = {
            "matmul": lambda: (Matmul(), x, case.weight((8 + 16 * (second % 3), x.shape[1]))),  # noqa: B023
            "norm": lambda: (Normalize(1e-3, bool(second % 2)), x),  # noqa: B023
            "relu": lambda: (functions.relu, x),  # noqa: B023
            "add": lambda: (functions.add, x, alike[second % len(alike)]),  # noqa: B023
        }[kind]()
        values.append(case.apply(*operands, output=is_output))
    case.apply(functions.relu, values[-1], output=True)
    return case


def run_node_by_node(case):
    results = []
    for step in case.steps:
        values = case.weights | step
        for node in case.graph.nodes:
            values.update(zip(node.outputs, node.op.compute(*map(values.get, node.inputs)), strict=True))
        results += [values[name] for name, spec in case.graph.buffers.items() if spec.role is Role.OUTPUT]
    return results


RECIPES = st.lists(
    st.tuples(st.sampled_from(["matmul", "norm", "relu", "add"]), st.integers(-3, 3), st.integers(0, 9), st.booleans()),
    min_size=3,
    max_size=16,
)


@settings(seeded, max_examples=200)
@given(RECIPES)
def test_fusion_and_planning_keep_a_random_graphs_meaning(recipe):
    case = random_graph(recipe)
    for got, want in zip(case.run(ReferenceBackend()), run_node_by_node(case), strict=True):
        assert np.array_equal(got, want)


@settings(seeded, max_examples=20)
@given(RECIPES)
def test_the_cpu_runs_whatever_fusion_makes(recipe):
    case = random_graph(recipe)
    for got, want in zip(case.run(open_backend("cpu", 2)), run_node_by_node(case), strict=True):
        assert np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want)


@pytest.mark.parametrize("weights", ["f32", "bf16", "q8_0"])
def test_a_narrow_mlp_is_one_kernel_with_the_bits_of_two(tiny, weights, monkeypatch):
    chained = castiron.load(tiny, weights=weights)
    monkeypatch.setattr(chain, "wins", lambda first, second: False)
    apart = castiron.load(tiny, weights=weights)
    assert chained.plan.layers[0].mlp_act_out.bytes == 0 < apart.plan.layers[0].mlp_act_out.bytes
    assert np.array_equal(chained.logits(list(range(53))), apart.logits(list(range(53))))


def test_a_llama_layer_is_five_kernels(llama, monkeypatch):
    monkeypatch.setattr(chain, "wins", lambda first, second: False)  # As at any real width.
    plan = plan_of(llama)
    names = ["q_rope", "attn_output", "residual1", "mlp_act_out", "residual2"]
    assert plan.kernels[3:9] == [f"layers.0.{name}" for name in names] + ["layers.1.q_rope"]
    layer = plan.layers[0]
    absorbed = {
        "q_rope": [layer.ln1_output, layer.q, layer.k, layer.v, layer.k_rope],
        "attn_output": [layer.attn_scores, layer.attn_probs],
        "residual1": [layer.proj_output, layer.proj_out],
        "mlp_act_out": [layer.ln2_output, layer.mlp_gate_out, layer.mlp_up_out],
        "residual2": [layer.mlp_down_out],
    }
    for kernel, buffers in absorbed.items():
        assert {(each.absorbed_by, each.offset, each.bytes) for each in buffers} == {(f"layers.0.{kernel}", None, 0)}


def test_layers_have_their_named_buffers(llama, tmp_path):
    plan, gpt2 = plan_of(llama), plan_of(save_tiny(tmp_path, "gpt2"))
    first, second = plan.layers
    assert (first.bq, first.ln1_beta, gpt2.layers[0].q_rope, gpt2.layers[0].mlp_gate_w) == (None,) * 4
    assert first.output.offset == first.residual2.offset == second.input.offset
    assert first.attn_out.alias_of == "layers.0.attn_output"
    assert first.layer_start == first.ln1_gamma.offset and first.layer_end == second.layer_start
    assert first.mlp_up_w.offset == first.mlp_gate_w.offset + first.mlp_gate_w.bytes
    for layer in (*plan.layers, *gpt2.layers):
        assert (layer.wk.offset, layer.wv.offset) == tuple(w.offset + w.bytes for w in (layer.wq, layer.wk))
    with pytest.raises(AttributeError):
        _ = first.wz


def test_the_last_layer_finishes_only_the_rows_that_need_logits(llama):
    first, last = plan_of(llama).layers
    assert (first.mlp_act_out.shape, last.mlp_act_out.shape, last.q_rope.shape) == ((512, 160), (32, 160), (512, 128))


@pytest.mark.parametrize("weights", ["f32", "bf16", "q8_0"])
@pytest.mark.parametrize(
    ("embed", "hidden", "heads", "kv_heads", "vocab"),
    [(64, 160, 8, 2, 203), (576, 1536, 9, 3, 49152), (2048, 8192, 32, 8, 128256), (4096, 11008, 32, 32, 32000)],
)
def test_plans_are_aligned_tight_and_free_of_overlaps(edited, weights, embed, hidden, heads, kv_heads, vocab):
    folder = edited(
        hidden_size=embed,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=embed // heads,
        vocab_size=vocab,
        num_hidden_layers=6,
    )
    plan = plan_of(folder, weights=weights, random_weights=True)
    assert len(plan.regions["transient"]) <= 1.1 * plan.largest_live_set
    owners = [each for each in plan.buffers.values() if each.bytes and not each.alias_of]
    assert all(each.offset % 64 == 0 and each.offset + each.bytes <= plan.total_bytes for each in owners)
    for a, b in combinations(owners, 2):
        if a.offset < b.offset + b.bytes and b.offset < a.offset + a.bytes:
            assert a.spec.role.transient and b.spec.role.transient
            assert a.last_use < b.first_use or b.last_use < a.first_use
