"""`ops.dropout` and `ops.dropout_mask` against the manual's lines, and where a mask comes from without a seed."""

import judges
import numpy as np
import pytest
import torch
from judges import (
    BF16,
    CANARY,
    F16,
    F32,
    REAL_GPU,
    SEED,
    check,
    dropout_mask,
    on,
    only_canaries_around,
    random_values,
    sliced,
    spread,
    transposed,
)

import castiron
from castiron import CastironError, ops

device = judges.device
SHAPE = (9, 70)


def as_bits(mask):
    return np.packbits(mask, axis=-1, bitorder="little")


def assert_same(got, want):
    np.testing.assert_array_equal(got.cpu() if torch.is_tensor(got) else got, want, strict=True)


@pytest.mark.parametrize(
    ("shape", "p", "seed", "offset"),
    [
        ((2, 3, 5, 77), 0.1, SEED, 3 << 32 | 5),
        ((1031,), 0.5, 2**64 - 1, 2**64 - 1),
        ((130, 1), 0.1, 0, 2**63),
        ((3, 64), 0, 1, 0),
        ((3, 13), 0, 1, 0),
        ((3, 13), 1, 1, 0),
    ],
    ids=str,
)
def test_the_mask_is_the_manuals(shape, p, seed, offset, device):
    want = dropout_mask(shape, p, seed, offset)
    assert_same(ops.dropout_mask(shape, p, seed, offset, torch.device(device)), want)
    assert_same(ops.dropout_mask(shape, p, seed, offset, torch.device(device), packed=True), as_bits(want))


@on("cpu", "cuda")
@pytest.mark.parametrize("layout", [sliced, spread])
@pytest.mark.parametrize(("dtype", "packed"), [(torch.bool, False), (torch.uint8, False), (torch.uint8, True)], ids=str)
def test_a_mask_is_written_where_out_lies(dtype, packed, layout, device):
    want = dropout_mask((2, *SHAPE), 0.5, SEED, 4)
    want = as_bits(want) if packed else want.view(np.uint8)
    window = layout(torch.full(want.shape, CANARY, dtype=torch.uint8, device=device), CANARY)
    out = window.view(dtype)
    assert ops.dropout_mask((2, *SHAPE), 0.5, SEED, 4, device, packed, out) is out
    assert_same(window, want)
    assert only_canaries_around(window)


@on("cpu", "cuda")
def test_tensors_hold_the_same_64_bits_as_integers(device):
    seed, offset = torch.tensor(SEED - 2**64, device=device), torch.tensor([-1], device=device)
    for given in [(seed, offset), (SEED, offset), (seed, 2**64 - 1)]:
        mask = ops.dropout_mask(SHAPE, 0.1, *given, device)
        assert torch.is_tensor(mask)
        assert_same(mask, dropout_mask(SHAPE, 0.1, SEED, 2**64 - 1))


def test_the_kind_of_array_follows_the_arguments():
    assert isinstance(ops.dropout_mask(SHAPE, 0.5, 1), np.ndarray)
    assert torch.is_tensor(ops.dropout_mask(SHAPE, 0.5, 1, device=torch.device("cpu")))
    out = np.zeros((9, 100), bool)[:, 3:73]
    assert ops.dropout_mask(SHAPE, 0.5, 1, out=out) is out
    assert_same(out, dropout_mask(SHAPE, 0.5, 1, 0))


@on("cpu", REAL_GPU)
def test_masks_are_unbiased_and_independent(device):
    mask, *others = (
        ops.dropout_mask((1024, 1024), 0.1, seed, offset, torch.device(device)).cpu().numpy()
        for seed, offset in [(1, 0), (1, 1), (1, 2**32), (2, 0), (1 + 2**32, 0)]
    )
    assert mask.mean() == pytest.approx(0.9, abs=1.2e-3)  # Four deviations, as below.
    others += [np.roll(mask, 1, 0), np.roll(mask, 1, 1), np.roll(mask, 32, 1)]
    assert all(abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 4 / 1024 for other in others)


HUGE = (2**16 + 2, 2**15 + 8)


def huge_tail():
    return random_values((3, HUGE[1]), SEED, 0, HUGE[0] - 3) < 2**15


@on("cpu", REAL_GPU)
def test_more_than_two_to_the_31_bits(device):
    assert_same(ops.dropout_mask(HUGE, 0.5, SEED, device=device, packed=True)[-3:], as_bits(huge_tail()))


@on(REAL_GPU)
def test_more_than_two_to_the_31_elements(device):
    assert_same(ops.dropout_mask(HUGE, 0.5, SEED, device=device)[-3:], huge_tail())
    x = torch.zeros(HUGE, dtype=F16, device=device)
    x[-3:] = 1
    assert_same(ops.dropout(x, 0.5, SEED)[-3:], huge_tail() * np.float16(2))


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "p"),
    [
        ((3, 11, 77), F32, sliced, 0.1),
        ((40, 130), BF16, transposed, 0.7),
        ((1031,), F16, spread, 0.5),
        (SHAPE, F32, torch.clone, 0),
        (SHAPE, F32, torch.clone, 1),
    ],
)
def test_values_and_gradients(shape, dtype, layout, p, device):
    arguments = dict(x=layout(torch.randn(shape).to(dtype)), p=p, seed=SEED, offset=2**40)
    check(ops.dropout, judges.dropout, arguments, device)
    check(ops.dropout, judges.dropout, arguments, device, summed=True)


def test_kept_values_are_scaled_by_the_rate_that_is_realised():
    assert ops.dropout(np.ones((1000, 1000), np.float32), 0.9999, seed=1).max() == pytest.approx(65536 / 7)


@on("cpu", "cuda")
@pytest.mark.parametrize("shape", [(0, 70), (9, 0)], ids=str)
def test_empty_shapes(shape, device):
    check(ops.dropout, judges.dropout, dict(x=torch.zeros(shape), p=0.5, seed=1), device)
    empty = np.zeros(shape, bool)
    assert_same(ops.dropout_mask(shape, 0.5, 1, device=torch.device(device)), empty)
    assert_same(ops.dropout_mask(shape, 0.5, 1, device=torch.device(device), packed=True), as_bits(empty))


def test_numpy_counts_offsets_under_one_seed():
    for seed in (SEED, 5, 5):
        castiron.manual_seed(seed)
        assert_same(ops.dropout_mask(SHAPE, 0.5), dropout_mask(SHAPE, 0.5, seed, 0))
        assert_same(ops.dropout(np.ones(SHAPE, np.float32), 0.5) > 0, dropout_mask(SHAPE, 0.5, seed, 1))
        assert_same(ops.dropout_mask(SHAPE, 0.5, offset=40), dropout_mask(SHAPE, 0.5, seed, 40))
        assert_same(ops.dropout_mask(SHAPE, 0.5, seed=8), dropout_mask(SHAPE, 0.5, 8, 0))


@pytest.mark.parametrize(
    ("call", "masks"),
    [
        (lambda x: ops.mlp(x, x[0, 0], x[0, 0], dropout1=0.5, dropout2=0.5), 2),
        (lambda x: ops.attention(x, x, x, dropout_p=0.5, seq_starts=[0, 2, 5]), 3),
    ],
    ids=["mlp", "packed attention"],
)
def test_no_offset_of_a_call_with_several_masks_is_used_again(call, masks):
    castiron.manual_seed(5)
    call(np.ones((1, 1, 8, 8), np.float32))
    fresh = ops.dropout_mask(SHAPE, 0.5)
    assert not any(np.array_equal(fresh, dropout_mask(SHAPE, 0.5, 5, offset)) for offset in range(masks))


@on("cpu", REAL_GPU)
def test_tensors_follow_pytorchs_generator(device):
    def draws(seed):
        torch.manual_seed(seed)
        x = torch.ones(SHAPE, device=device)
        fresh = [ops.dropout(x, 0.5) > 0, ops.dropout(x, 0.5) > 0, ops.dropout_mask(SHAPE, 0.5, device=x.device)]
        return torch.stack([*fresh, ops.dropout(x, 0.5, offset=3) > 0]).cpu()

    first, again, other = draws(1), draws(1), draws(2)
    assert torch.equal(first, again)
    assert len(torch.cat([first, other]).byte().unique(dim=0)) == 8
    assert_same(first[3], dropout_mask(SHAPE, 0.5, 1, 3))


@on("cpu", REAL_GPU)
def test_the_backward_pass_has_the_mask_of_the_forward_pass(device):
    x, seed = torch.ones(SHAPE, device=device, requires_grad=True), torch.tensor(1, device=device)
    for y in [ops.dropout(x, 0.5), ops.dropout(x, 0.5), ops.dropout(x, 0.5, seed)]:
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("shape", dict(shape=(3, -1))),
        ("shape", dict(shape=(2.5, 4))),
        ("(shape|rows)", dict(shape=(2**16, 2**16, 1))),
        ("p", dict(p=1.01)),
        ("p", dict(p="half")),
        ("seed", dict(seed=2**64)),
        ("seed", dict(seed=1.5)),
        ("seed", dict(seed=torch.tensor([1, 2]))),
        ("offset", dict(offset=2**64)),
        ("offset", dict(offset=torch.tensor(1, dtype=torch.int32))),
        ("device", dict(device="abacus")),
        ("out", dict(out=np.zeros((9, 71), bool))),
        ("out", dict(out=np.zeros(SHAPE, np.float32))),
        ("out", dict(out=np.zeros(SHAPE, np.uint8), packed=True)),
        ("out", dict(out=np.frombuffer(bytes(9 * 70), np.uint8).reshape(SHAPE))),
    ],
)
def test_a_mistake_is_named(name, mistake):
    with pytest.raises(CastironError, match=rf"\b{name}\b"):
        ops.dropout_mask(**dict(shape=SHAPE, p=0.5, seed=1) | mistake)


@pytest.mark.parametrize("x", [np.zeros(3), torch.zeros(3, dtype=torch.int32), [1.0]], ids=["f64", "int32", "list"])
def test_values_of_another_type_are_refused(x):
    with pytest.raises(CastironError, match=r"\bx\b"):
        ops.dropout(x, 0.5)
