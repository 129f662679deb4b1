"""The case list on a GPU or, where there is none, in Triton's interpreter."""

import numpy as np
import pytest
from cases import CASES, attention, backward_products, matmul, sample, self_attention, training_layer
from hypothesis import given, settings
from test_kernels import check, describe
from test_passes import RECIPES, random_graph, run_node_by_node, seeded

from castiron.backends.gpu.kernels.attention import uncached
from castiron.backends.gpu.kernels.matmul import tilings
from castiron.runtime.devices import open_backend

# Sizes that reach the widest tiles, long sums and large vocabularies.
LARGE = [
    (matmul, "bf16", 2048, 3080, (1, 8, 33, 200, 2100)),
    (matmul, "q8_0", 2048, 1024, (1, 8, 64, 1500)),
    (matmul, "bf16", 14336, 512, (1, 16, 300)),
    (training_layer, 768, (5000, 128)),
    (attention, "bf16", 8, 2, 128),
    (attention, "f32", 2, 1, 256),
    (self_attention, "bf16", 4, 2, 128, 0.1, (2100, 1, 129)),
    (self_attention, "bf16", 2, 1, 256, 0.1),
    (attention, "bf16", 32, 1, 16),
    (sample, 50257),
]
SLOW = [each for each in CASES if each[0] is sample] + LARGE
QUICK = [each for each in CASES if each not in SLOW] + [(sample, 45, 20), (sample, 2500, 10)]


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(each, marks=pytest.mark.gpu) for each in SLOW)], ids=describe)
def test_the_gpu_agrees_with_the_reference(case):
    check(case, open_backend("cuda", None))


@pytest.mark.parametrize("case", [(training_layer, 136, (1, 300)), (backward_products, "bf16", "bf16")], ids=describe)
def test_the_copy_engine_fetches_the_same_tiles(case, monkeypatch):
    monkeypatch.setattr(tilings, "_LONG", 0)
    check(case, open_backend("cuda", None))


def test_a_mask_too_large_to_keep_is_drawn_where_it_is_used(monkeypatch):
    monkeypatch.setattr(uncached, "MASK_BYTES", 1)
    check((self_attention, "bf16", 4, 2, 16, 0.3, (70, 3)), open_backend("cuda", None))


@settings(seeded, max_examples=20)
@given(RECIPES)
def test_the_gpu_runs_whatever_fusion_makes(recipe):
    case = random_graph(recipe)
    for got, want in zip(case.run(open_backend("cuda", None)), run_node_by_node(case), strict=True):
        assert np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want)
