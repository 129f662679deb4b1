import functools

import numpy as np
import pytest
from cases import CASES, Case, matmul

from castiron.backends.cpu.backend import CpuBackend
from castiron.backends.cpu.isa import ISAS, host_target, least_target, usable_isas
from castiron.backends.reference import ReferenceBackend
from castiron.formats import WEIGHT_DTYPES, decode
from castiron.primitives import Matmul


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
    check(case, CpuBackend(least_target(ISAS[isa]), threads=3))


@pytest.mark.parametrize("isa", usable_isas())
def test_the_largest_small_codes_saturate_nothing(isa):
    for name in ("q4_0", "q5_0", "q6_k"):
        dtype, case = WEIGHT_DTYPES[name], Case(1e-4)
        blocks = np.full((8, dtype.nbytes(256)), 0xFF, np.uint8).view(dtype.item)
        for field in (each for each in dtype.item.names if dtype.item[each] == np.float16):
            blocks[field] = 1
        x = case.rows("x", 256, (2,))
        case.steps[0]["x"] = np.float32([[1], [-1]]).repeat(256, 1)
        case.apply(Matmul(), x, case.weight((8, 256), name, blocks), output=True)
        (result,) = case.run(CpuBackend(least_target(ISAS[isa]), threads=1))
        np.testing.assert_allclose(result, case.steps[0]["x"] @ decode(blocks).T, rtol=1e-4)


@pytest.mark.parametrize("depth", [6000, 20000])
def test_a_sliced_product_gives_one_row_the_bits_of_many(depth):
    case = matmul("f32", depth, 40, (30, 1))
    case.steps[1]["x"] = case.steps[0]["x"][:1]
    many, one = case.run(CpuBackend(host_target(), threads=2))
    assert np.array_equal(many[:1], one)
    np.testing.assert_allclose(many, case.steps[0]["x"] @ case.weights["weight0"].T, atol=2e-3)
