"""The fused operations within PyTorch's machinery, and within transformers."""

from functools import partial

import judges
import pytest
import torch
import transformers
from judges import BF16, REAL_GPU, SEED, assert_near, differing, layers, moved, on, outcome, qkv
from models import TINY, random_ids, whole_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from castiron import CastironError, ops

device = judges.device


class Recorder(TorchDispatchMode):
    """Keeps each call of one of our custom ops, with copies of its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "castiron":
            in_backward = torch._C._current_graph_task_id() != -1

            def copy(x):
                return x.detach().clone().requires_grad_(x.requires_grad and not in_backward)

            self.calls.append((op, *tree_map_only(torch.Tensor, copy, (args, kwargs or {}))))
        return op(*args, **kwargs or {})


def use_mlp(device):
    arguments = layers((2, 5), 8, 24, 8, extras="bias1 gate residual") | dict(dropout1=0.2, seed=SEED)
    outcome(ops.mlp, arguments, device)
    out, hidden = (torch.zeros(2, 5, width, device=device) for width in (8, 24))
    ops.mlp(**moved(arguments, device), out=out, hidden_out=hidden)


def use_attention(device):
    extras = dict(mask=torch.randn(5, 7), dropout_p=0.2, seed=torch.tensor(3), return_lse=True, return_randvals=True)
    outcome(ops.attention, qkv(2, 2, 5, 7, 8, key_heads=1) | extras, device)
    outcome(ops.attention, qkv(1, 2, 7, 7, 8) | dict(causal=True, seq_starts=torch.tensor([0, 3])), device)


def use_dropout(device):
    outcome(ops.dropout, dict(x=torch.randn(3, 40), p=0.2, seed=1), device)
    ops.dropout_mask((3, 40), 0.2, 1, device=torch.device(device), packed=True)
    ops.dropout_mask((3, 40), 0.2, 1, device=device, out=torch.zeros(3, 40, dtype=torch.bool, device=device))


USES = [use_mlp, use_attention, use_dropout]


def recorded(use, device):
    with Recorder() as recorder:
        use(device)
    return recorder.calls


@on("cpu", REAL_GPU)
@pytest.mark.parametrize("use", USES)
def test_opcheck(use, device):
    assert {verdict for call in recorded(use, device) for verdict in torch.library.opcheck(*call).values()} == {
        "SUCCESS"
    }


def test_opcheck_is_given_every_op():
    checked = {op.name() for use in USES for op, *_ in recorded(use, "cpu")}
    assert checked == {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("castiron::")}


def block(a, w, v, seed=None, activation="gelu_tanh"):
    """A layer that uses every operation that has a gradient."""
    heads = a.unflatten(2, (2, 16)).transpose(1, 2)
    mixed = ops.attention(heads, heads, heads, causal=True, dropout_p=0.2, seed=seed).transpose(1, 2).flatten(2)
    return ops.dropout(ops.mlp(mixed, w, v, activation=activation, residual=a, dropout1=0.2, seed=seed), 0.2, seed)


def block_operands(tokens=19):
    return layers((3, tokens), 32, 48, 32)


def assert_all_near(got, want):
    for name in want:
        assert_near(got[name], want[name], name=name)


@on("cpu", REAL_GPU)
@pytest.mark.parametrize("name", ["mlp", "mlp with a residual", "attention"])
def test_autocast_narrows_the_matrices_and_not_the_residual(name, device):
    operation, arguments = {
        "mlp": (ops.mlp, layers(19, 32, 48, 32)),
        "mlp with a residual": (ops.mlp, layers(19, 32, 48, 32, extras="residual")),
        "attention": (ops.attention, qkv(1, 2, 19, 19, 16)),
    }[name]

    def by_hand(**operands):
        return operation(**{name: x if name == "residual" else x.to(BF16) for name, x in operands.items()})

    got = outcome(torch.autocast(device, BF16)(operation), arguments, device)
    want = outcome(by_hand, arguments, device)
    assert got["result 0"].dtype == want["result 0"].dtype and not differing(got, want)


@on("cpu", REAL_GPU)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(reentrant, device):
    def gradients(function):
        operands = [each.to(device).requires_grad_() for each in block_operands().values()]
        torch.manual_seed(1)
        function(*operands).square().sum().backward()
        return {index: each.grad for index, each in enumerate(operands)}

    assert_all_near(gradients(partial(checkpoint, block, use_reentrant=reentrant)), gradients(block))


def test_a_second_derivative_is_refused_rather_than_wrong():
    a, w, v = (each.requires_grad_() for each in layers(19, 32, 48, 32).values())
    with pytest.raises((CastironError, RuntimeError)):
        (gradient,) = torch.autograd.grad(ops.mlp(a, w, v).sum(), a, create_graph=True)
        gradient.square().sum().backward()


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    ("device", "backend", "options"),
    [
        ("cpu", "aot_eager", dict(seed=SEED)),
        ("cpu", "aot_eager", dict(seed=torch.tensor(5), activation=lambda x: torch.relu(x) ** 2 / 3)),
        ("cpu", "inductor", dict(seed=1)),
        pytest.param("cuda", "aot_eager", dict(seed=torch.tensor(5)), marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
def test_a_compiled_block_is_one_graph(device, backend, options, compiled):
    arguments = block_operands() | options
    assert_all_near(outcome(compiled(block, backend=backend), arguments, device), outcome(block, arguments, device))


def test_one_dynamic_graph_serves_every_length(compiled):
    function = compiled(block, dynamic=True)
    for tokens, stance in [(19, "default"), (7, "fail_on_recompile"), (70, "fail_on_recompile")]:
        arguments = block_operands(tokens) | dict(seed=5)
        with torch.compiler.set_stance(stance):
            assert_all_near(outcome(function, arguments), outcome(block, arguments))


def test_compiled_code_fills_outputs(compiled):
    def fill(a, w, v, out, hidden, mask):
        ops.dropout_mask(mask.shape, 0.5, 1, out=mask)
        return ops.mlp(a, w, v, out=out, hidden_out=hidden) + 1

    def filled(function):
        outputs = dict(out=torch.zeros(19, 32), hidden=torch.zeros(19, 48), mask=torch.zeros(3, 40, dtype=torch.bool))
        return outputs | dict(result=function(**layers(19, 32, 48, 32), **outputs))

    assert not differing(filled(compiled(fill)), filled(fill))


def test_compiled_code_draws_fresh_masks_and_keeps_them_for_the_backward_pass(compiled):
    twice = compiled(lambda x, y: (ops.dropout(x, 0.5), ops.dropout(x, 0.5) * y))
    x, y = torch.ones(9, 70, requires_grad=True), torch.ones(9, 70)
    torch.manual_seed(1)
    first, later = twice(x, y), twice(x, y)
    assert len(torch.stack([*first, *later]).unique(dim=0)) == 4
    assert torch.equal(torch.autograd.grad(sum(first).sum(), x)[0], sum(first))
    torch.manual_seed(1)
    assert torch.equal(twice(x, y)[0], first[0])


def replayable(function):
    """Captures a CUDA graph. What is returned replays it, and gives copies of its results."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        results = function()

    def replay():
        graph.replay()
        return {name: each.clone() for name, each in results.items()}

    return replay


def block_step(operands, seed):
    leaves = [each.detach().requires_grad_() for each in operands.values()]
    result = block(*leaves, seed)
    return dict(zip(operands, torch.autograd.grad(result.square().sum(), leaves), strict=True), result=result.detach())


@on(REAL_GPU)
def test_a_cuda_graph_reads_its_seed_at_each_replay(device):
    operands, seed = moved(block_operands(), device), torch.tensor(0, device=device)
    replay = replayable(partial(block_step, operands, seed))
    for value in (1, 2**40):
        seed.fill_(value)
        assert not differing(replay(), block_step(operands, value))


@on(REAL_GPU)
def test_a_cuda_graph_without_a_seed_follows_pytorchs_generator(device):
    operands = moved(block_operands(), device)
    replay = replayable(partial(block_step, operands, None))
    torch.manual_seed(1)
    first, second = replay(), replay()
    torch.manual_seed(1)
    assert differing(first, second) == list(first) and not differing(first, replay())


@on(REAL_GPU)
def test_work_waits_its_turn_on_the_current_stream(device):
    operands = moved(block_operands(), device)
    want, late = block_step(operands, 1), torch.zeros_like(operands["a"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would find the zeros.
        got = block_step(operands | dict(a=late.copy_(operands["a"])), 1)
    torch.cuda.synchronize()
    assert not differing(got, want)


def ours_and_eager(source, device="cpu", **changes):
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, source, dtype=torch.float32, **changes)
    return [load(attn_implementation=name).to(device) for name in (ops.register_attention(), "eager")]


def prompts(padding, device="cpu"):
    ids, real = torch.tensor([random_ids(23, 1), random_ids(23, 2)]), torch.ones(2, 23, dtype=torch.int64)
    real[1, {"none": slice(0), "left": slice(9), "right": slice(14, None)}[padding]] = 0
    return dict(input_ids=ids.to(device), attention_mask=real.to(device))


@on("cpu", REAL_GPU)
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_transformers_gives_the_same_logits_and_gradients(tiny, padding, device):
    batch = prompts(padding, device)
    real = batch["attention_mask"].bool()

    def step(model):
        logits = model(**batch).logits[real]
        torch.nn.functional.cross_entropy(logits, batch["input_ids"][real]).backward()
        return logits.cpu(), {name: each.grad.cpu().numpy() for name, each in model.named_parameters()}

    ours, eager = ours_and_eager(tiny, device)
    with Recorder() as recorder:
        logits, gradients = step(ours)
    want_logits, want_gradients = step(eager)
    assert_near(logits, want_logits)
    assert whole_error(gradients, want_gradients) < 2e-5
    assert recorder.calls  # It was our attention that ran.


@pytest.mark.parametrize(
    "cache", [{}, dict(prefill_chunk_size=9), dict(cache_implementation="static")], ids=["dynamic", "chunks", "static"]
)
@pytest.mark.parametrize("padding", ["none", "left"])
def test_transformers_generates_the_same(tiny, padding, cache):
    settings = dict(max_new_tokens=6, do_sample=False, pad_token_id=0, disable_compile=True, **cache)
    got, want = (
        model.generate(**prompts(padding), **settings, output_logits=True, return_dict_in_generate=True)
        for model in ours_and_eager(tiny)
    )
    assert torch.equal(got.sequences, want.sequences)
    assert_near(torch.stack(got.logits), torch.stack(want.logits))


def test_transformers_drops_only_in_training(llama):
    ours, eager = ours_and_eager(llama, attention_dropout=0.5)
    assert_near(ours(**prompts("none")).logits, eager(**prompts("none")).logits)
    first, second = (ours.train()(**prompts("none")).logits for _ in range(2))
    assert not torch.equal(first, second)


def random_model(family, attention, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY["llama"] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def test_transformers_sliding_window_is_kept():
    ours, eager = (random_model("mistral", name, sliding_window=5) for name in (ops.register_attention(), "eager"))
    assert_near(ours(**prompts("none")).logits, eager(**prompts("none")).logits)


def test_soft_capping_is_refused_by_name():
    with pytest.raises(CastironError, match=r"soft-?cap"):
        attend = transformers.AttentionInterface()[ops.register_attention()]
        attend(None, *judges.qkv(1, 1, 2, 2, 8).values(), None, softcap=50.0)


def test_the_manuals_examples_run():
    exec("\n".join(judges.python_blocks("ops.md")), names := {})
    assert names["y"].shape == (1000, 64) and names["kept"].mean() == pytest.approx(0.9, abs=0.01)
    assert names["model"].config._attn_implementation == names["name"]


def test_a_model_that_would_misread_our_masks_is_refused():
    config = transformers.AutoConfig.for_model("bloom", vocab_size=50, hidden_size=16, n_layer=1, n_head=2)
    with pytest.raises(ValueError, match="eager"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation=ops.register_attention())


@on("cpu", "generic", "cuda")
@pytest.mark.parametrize("dtype", [judges.F32, judges.BF16])
def test_a_column_major_gradient_reaches_every_weight(dtype, device):
    def gradients(function):
        given = {name: x.to(device).requires_grad_() for name, x in judges.layers(20, 16, 32, 64, dtype).items()}
        function(**given).backward(torch.randn(64, 20, dtype=dtype).to(device).T)
        return {name: each.grad.float().cpu().numpy() for name, each in given.items()}

    plain = gradients(lambda a, w, v: torch.tanh(a @ w) @ v)
    assert whole_error(gradients(partial(ops.mlp, activation="tanh")), plain) < (1e-5 if dtype == judges.F32 else 0.02)


def test_tensors_without_memory_or_with_a_tangent_do_no_harm():
    a, w, v = judges.layers(4, 8, 16, 8).values()
    with pytest.raises(CastironError, match="forward-mode"):
        torch.func.jvp(lambda x: ops.mlp(x, w, v), (a,), (a,))
    torch.sgn(ops.mlp(a.requires_grad_(), w, v)).sum().backward()
    assert not a.grad.any()
    w.untyped_storage().resize_(0)
    with pytest.raises(CastironError, match="w has no memory"):
        ops.mlp(a, w, v)


def test_one_column_many_scales_and_an_epilogue_that_works_in_place():
    def twice_aliased(x):
        y = x
        y *= 2
        return +x + y

    given = judges.layers(4, 8, 16, 1, judges.BF16, "gate bias2 scale2")
    a, w, v, gate, bias, scale = (each.float() for each in given.values())
    got = ops.mlp(**given, scale1=0.5, activation=twice_aliased)
    torch.testing.assert_close(got.float(), (4 * a @ gate * (a @ w * 0.5)) @ v * scale + bias, rtol=0.03, atol=0.03)
