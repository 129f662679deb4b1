import functools
import platform

import numpy as np
import pytest
from cases import CASES, attention, gated_mlp, gather, matmul, sample

from castiron.backends.cpu.backend import CpuBackend
from castiron.backends.cpu.isa import ISAS, Target, host_target, usable_isas
from castiron.backends.reference import ReferenceBackend


def describe(case):
    return "-".join(map(str, (case[0].__name__, *case[1:]))).replace(" ", "")


@functools.cache
def expected(case):
    return case[0](*case[1:]).run(ReferenceBackend())


def check(case, backend):
    built = case[0](*case[1:])
    results = built.run(backend)
    for got, want in zip(results, expected(case), strict=True):
        if want.ndim == 1:
            np.testing.assert_allclose(got, want, atol=1e-5, rtol=1e-6)
        else:  # Row by row, so that one wrong row cannot hide among many.
            errors, sizes = np.linalg.norm(got - want, axis=1), np.linalg.norm(want, axis=1) + built.floor
            assert (errors <= built.tolerance * sizes).all(), (errors / sizes).max()


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize("case", CASES, ids=describe)
def test_the_cpu_agrees_with_the_reference(case, isa):
    check(case, CpuBackend(host_target()._replace(isa=ISAS[isa]), threads=3))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize(
    "case", [(gather, "f16", 96), (gated_mlp, "q8_0"), (attention, "bf16", 3, 3, 9), (sample, 45)], ids=describe
)
def test_the_generic_record_needs_nothing_beyond_sse2(case):
    check(case, CpuBackend(Target(ISAS["generic"], "x86-64", ""), threads=3))


@pytest.mark.parametrize("depth", [6000, 20000])
def test_a_sliced_product_gives_one_row_the_bits_of_many(depth):
    case = matmul("f32", depth, 40, (30, 1))
    case.steps[1]["x"] = case.steps[0]["x"][:1]
    many, one = case.run(CpuBackend(host_target(), threads=2))
    assert np.array_equal(many[:1], one)
    np.testing.assert_allclose(many, case.steps[0]["x"] @ case.weights["weight0"].T, atol=2e-3)
