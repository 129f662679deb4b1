"""`ops.attention` against its definition. Each set of options is compiled anew, so a case combines many."""

import judges
import numpy as np
import pytest
import torch
from judges import (
    BF16,
    F16,
    F32,
    REAL_GPU,
    SEED,
    assert_near,
    check,
    laid_out,
    moved,
    on,
    outcome,
    padded,
    qkv,
    sliced,
    spread,
    transposed,
)

from castiron import CastironError, ops

device = judges.device


def tokens_first(x):
    """As a projection leaves it."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def boolean_mask(*shape):
    mask = torch.rand(shape) < 0.6
    mask[..., 3, :] = False
    mask[..., 5, :-1] = False  # Its first tiles are empty, but it is not.
    return mask


def additive_mask(*shape, dtype=F32):
    return torch.randn(shape).where(boolean_mask(*shape), -torch.inf).to(dtype)


def slopes(*shape):
    return torch.rand(shape) / 4


CASES = {
    "defaults": qkv(2, 2, 37, 70, 24),
    "causal, dropout, tokens first": laid_out(
        qkv(1, 2, 150, 150, 64, BF16), q=tokens_first, k=tokens_first, v=tokens_first
    )
    | dict(causal=True, dropout_p=0.1, seed=SEED, offset=2**63 + 5),
    "grouped, fewer queries, random values, slices": laid_out(
        qkv(1, 4, 21, 77, 9, key_heads=2), q=sliced, k=sliced, v=sliced
    )
    | dict(causal=True, scale=0.7, dropout_p=0.3, seed=3, return_lse=True, return_randvals=True),
    "causal, more queries, one key head, padded": laid_out(
        qkv(1, 3, 100, 30, 80, F16, key_heads=1), q=padded, k=padded, v=padded
    )
    | dict(causal=True, return_lse=True),
    "window, slopes, transposes": laid_out(qkv(1, 2, 140, 160, 16), q=transposed, k=transposed, v=spread)
    | dict(window=20, alibi_slopes=slopes(2), return_lse=True),
    "causal window, slopes by batch, seed in a tensor": qkv(2, 2, 70, 70, 32, F16)
    | dict(causal=True, window=33, alibi_slopes=slopes(2, 2))
    | dict(dropout_p=0.5, seed=torch.tensor(-2), offset=torch.tensor(2**40)),
    "uneven window, heads of 1, negative scale": qkv(1, 2, 90, 75, 1) | dict(window=(40, 3), scale=-1.5),
    "open window, heads of 256": qkv(1, 2, 40, 67, 256, BF16, key_heads=1) | dict(window=(None, 7)),
    "one query, padding mask": qkv(2, 4, 1, 131, 128, BF16, key_heads=2)
    | dict(causal=True, mask=torch.arange(131) >= torch.tensor([0, 70]).view(2, 1, 1, 1)),
    "one query on split keys, window, slopes": qkv(1, 6, 1, 700, 20, key_heads=2)
    | dict(window=400, alibi_slopes=slopes(6), mask=torch.randn(6, 1, 700), return_lse=True),
    "one query in many sequences, some blind": qkv(5, 2, 1, 70, 16, F16)
    | dict(mask=torch.arange(70) < torch.tensor([70, 0, 1, 64, 0]).view(5, 1, 1, 1), return_lse=True),
    "boolean mask, window ahead, dropout": qkv(2, 2, 35, 83, 20)
    | dict(mask=transposed(boolean_mask(35, 83)), window=(0, None), dropout_p=0.2, seed=SEED, return_lse=True),
    "additive mask, grouped, dropout": qkv(2, 2, 45, 71, 12, key_heads=1)
    | dict(mask=sliced(additive_mask(2, 2, 45, 71)), dropout_p=0.2, seed=1, offset=9, return_lse=True),
    "shared additive mask, causal": qkv(2, 2, 50, 50, 40, BF16)
    | dict(mask=additive_mask(2, 50, 50, dtype=BF16), causal=True),
    "packed, offsets that carry": qkv(1, 2, 130, 130, 16, F16)
    | dict(seq_starts=[0, 0, 1, 71, 71, 100], causal=True, dropout_p=0.25, seed=SEED, offset=2**32 - 3)
    | dict(return_randvals=True),
    "packed pair, sequences with no queries or no keys": qkv(1, 2, 60, 110, 10, key_heads=1)
    | dict(seq_starts=(torch.tensor([0, 9, 9, 14, 40, 60]).int(), torch.tensor([0, 70, 75, 75, 80, 110]).int()))
    | dict(window=(30, 2), alibi_slopes=slopes(2), dropout_p=0.1, seed=2, return_lse=True, return_randvals=True),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, device):
    check(ops.attention, judges.attention, CASES[case], device)


LONG = {  # They cross the edges of tiles and of spans of keys.
    "causal, dropout": ((1, 1, 1030, 1030, 64, BF16), dict(causal=True, dropout_p=0.1, seed=SEED)),
    "grouped": ((2, 4, 257, 1025, 24, F32, 2), dict(return_lse=True)),
    "window": ((1, 2, 700, 2100, 128, BF16, 1), dict(causal=True, window=300)),
    "packed": ((1, 2, 1600, 1600, 80, F16), dict(causal=True, seq_starts=torch.tensor([0, 255, 511, 1536]))),
}


@on("cpu", REAL_GPU)
@pytest.mark.parametrize("case", LONG)
def test_long_sequences(case, device):
    shape, options = LONG[case]
    check(ops.attention, judges.attention, qkv(*shape) | options, device)


@on("cpu", REAL_GPU)
@pytest.mark.parametrize("shape", [(1100,), (2, 1, 1, 1100), (1, 2, 20, 1)], ids=str)
def test_a_masks_gradient_is_summed_over_what_it_broadcasts_to(shape, device):
    arguments = qkv(2, 2, 20, 1100, 8) | dict(mask=torch.randn(shape), return_lse=True)
    check(ops.attention, judges.attention, arguments, device, frozen=("q", "k", "v"))


@on("cpu", "cuda")
def test_shared_keys_and_the_gradient_of_a_sum(device):
    arguments = qkv(2, 2, 19, 33, 24) | dict(return_lse=True)
    arguments["k"] = arguments["k"][:1].expand(2, -1, -1, -1)
    check(ops.attention, judges.attention, arguments, device, summed=True, frozen=("v",))


@on("cpu", REAL_GPU)
def test_the_last_query_stands_at_the_last_key(device):
    q, k, v = (each.to(device) for each in (torch.zeros(1, 1, 2, 5), torch.zeros(1, 1, 5, 5), torch.eye(5)[None, None]))
    assert_near(ops.attention(q, k, v, causal=True)[0, 0], torch.tensor([[0.25] * 4 + [0], [0.2] * 5]))


@on("cpu", "cuda")
@pytest.mark.parametrize("case", ["boolean mask, window ahead, dropout", "additive mask, grouped, dropout"])
def test_a_query_that_sees_no_key_gives_exact_zeros(case, device):
    got = outcome(ops.attention, CASES[case], device)
    assert not got["result 0"][:, :, 3].any() and not got["gradient of q"][:, :, 3].any()
    assert got["result 1"][:, :, 3].isneginf().all()


@on("cpu", "cuda")
@pytest.mark.parametrize("low", [torch.finfo(F32).min, -1e9])
def test_a_row_masked_by_a_finite_number_stays_finite(low, device):
    seen = boolean_mask(20, 70)
    arguments = qkv(1, 2, 20, 70, 24) | dict(mask=torch.zeros(20, 70).where(seen, low))
    got, want = outcome(ops.attention, arguments, device), outcome(judges.attention, judges.widened(arguments))
    assert all(each.isfinite().all() for each in got.values())
    for name in ("result 0", "gradient of q"):
        assert_near(got[name][:, :, seen.any(1)], want[name][:, :, seen.any(1)], name=name)


@on("cpu", REAL_GPU)
def test_large_scores_do_not_overflow(device):
    arguments = qkv(2, 2, 37, 300, 24)
    arguments["q"] *= 100
    assert_near(ops.attention(**moved(arguments, device)), judges.attention(**judges.widened(arguments)), 1e-4)


@on("cpu", REAL_GPU)
def test_a_rate_of_one_drops_everything(device):
    got = outcome(ops.attention, qkv(1, 2, 9, 40, 8) | dict(dropout_p=1.0, seed=1), device)
    assert not any(each.any() for each in got.values())


@on("cpu", "cuda")
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_operands(batch, queries, keys, device):
    check(ops.attention, judges.attention, qkv(batch, 2, queries, keys, 24) | dict(return_lse=True), device)


@on(REAL_GPU)
def test_more_than_two_to_the_31_scores(device):
    """Only the last queries of the last head are given a gradient, so that the judge needs no others."""
    tokens, last = 2**15 + 50, 6
    q, k, v = (each.to(device).requires_grad_() for each in qkv(1, 2, tokens, tokens, 16, F16).values())
    mask = torch.ones(1, 2, tokens, tokens, dtype=torch.bool, device=device)
    mask[0, 1, -last:] = seen = torch.rand(last, tokens) < 0.5
    mixed, values = ops.attention(q, k, v, mask=mask, dropout_p=0.5, seed=SEED, return_randvals=True)
    got = mixed[0, 1, -last:]

    first_row = 2 * tokens - last
    exact = [each.detach().cpu().double().requires_grad_() for each in (q, k, v)]
    weights = (exact[0][0, 1, -last:] @ exact[1][0, 1].T / 4).where(seen, -torch.inf).softmax(1)
    want = judges.dropout(weights, 0.5, SEED, first_row=first_row) @ exact[2][0, 1]
    assert np.array_equal(values[0, 1, -last:].cpu(), judges.random_values((last, tokens), SEED, 0, first_row))
    assert_near(got, want, 0.01)
    # Scaled, as training in f16 is, or the gradients of so many keys would underflow.
    gradients = (torch.autograd.grad(1024 * y.float().sum(), x) for y, x in [(got, (q, k, v)), (want, exact)])
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs, 0.01)


@on(REAL_GPU)
def test_memory_is_linear_in_the_tokens(device):
    tokens = 2**15
    arguments = qkv(1, 2, tokens, tokens, 64, BF16) | dict(causal=True, dropout_p=0.1, seed=1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    outcome(ops.attention, arguments, device)
    assert torch.cuda.max_memory_allocated() - before < 2 * tokens**2 / 8  # Less than a bit for each score.


@on(REAL_GPU)
def test_unchecked_starts_that_are_wrong_leave_the_gpu_working(device):
    arguments = CASES["packed pair, sequences with no queries or no keys"]
    wrong = torch.tensor([7, -(10**9), 2 * 10**9, 3, 59, 10**6]).int()
    outcome(ops.attention, arguments | dict(seq_starts=(wrong, wrong.flip(0)), return_randvals=False), device)
    check(ops.attention, judges.attention, arguments, device)


ONE_SEQUENCE = qkv(1, 4, 6, 6, 8)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("q", dict(q=torch.zeros(4, 6, 8))),
        ("q", {name: each.double() for name, each in ONE_SEQUENCE.items()}),
        ("k", dict(k=torch.zeros(1, 4, 6, 8, dtype=F16))),
        ("k", dict(k=torch.zeros(1, 4, 6, 8, device="meta"))),
        ("k", dict(k=np.zeros((1, 4, 6, 8), np.float32))),
        ("k", dict(k=torch.zeros(1, 3, 6, 8), v=torch.zeros(1, 3, 6, 8))),
        ("k", dict(k=torch.zeros(1, 4, 6, 9), v=torch.zeros(1, 4, 6, 9))),
        ("k", dict(k=torch.zeros(2, 4, 6, 8), v=torch.zeros(2, 4, 6, 8))),
        ("v", dict(v=torch.zeros(1, 4, 7, 8))),
        ("(head_dim|q)", qkv(1, 1, 2, 2, 257)),
        ("window", dict(window=-1)),
        ("window", dict(window=(1, 2, 3))),
        ("mask", dict(mask=torch.zeros(6, 7))),
        ("mask", dict(mask=torch.zeros(6, 6, dtype=torch.int64))),
        ("scale", dict(scale="large")),
        ("dropout_p", dict(dropout_p=1.5)),
        ("alibi_slopes", dict(alibi_slopes=torch.ones(3))),
        ("seq_starts", dict(seq_starts=[1, 3])),
        ("seq_starts", dict(seq_starts=[0, 4, 2])),
        ("seq_starts", dict(seq_starts=torch.tensor([0, 7]))),
        ("seq_starts", dict(seq_starts=torch.tensor([0.0, 2.5]))),
        ("seq_starts", dict(seq_starts=([0, 2], [0, 1, 2, 3]))),
        ("seq_starts", qkv(2, 4, 6, 6, 8) | dict(seq_starts=[0, 3])),
        ("mask", dict(seq_starts=[0, 3], mask=torch.zeros(6, 6))),
    ],
)
def test_a_mistake_is_named(name, mistake):
    with pytest.raises(CastironError, match=rf"\b{name}\b"):
        ops.attention(**ONE_SEQUENCE | mistake)
