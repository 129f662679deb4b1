"""The forward pass that the families share. Every activation is [tokens, width]."""

from collections.abc import Sequence

from castiron.errors import CastironError
from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dims import Dim, fixed
from castiron.ir.dtypes import I32
from castiron.ir.functions import add, gated, multiply, multiply_above_one, times
from castiron.ir.philox import KEEP_ALL, keep_threshold
from castiron.models.buffers import CONTEXT
from castiron.models.config import Config
from castiron.models.tracer import Tracer
from castiron.primitives import (
    Attention,
    Band,
    CacheWrite,
    CrossEntropy,
    Draw,
    Dropout,
    DropoutMask,
    Gather,
    Matmul,
    Normalize,
    Recall,
    Remember,
    Rope,
    Sample,
    SelfAttention,
)
from castiron.primitives.dropout import SITE_BITS

# Dropout's sites, numbered from 16 * (layer + 1); the embedding's is 0. Resumed runs depend on them: only append.
SITES = ("attn_probs", "proj_output", "mlp_down_out", "wq", "wk", "wv", "wo", "mlp_gate_w", "mlp_up_w", "mlp_down_w")
SITES_A_LAYER = 16

# Rounding the head's input to 8 bits would cost as much accuracy as rounding every weight in the model.
_HEAD, _LOW_RANK = Matmul(precise=True), Matmul(low_rank=True)


def _draw(net: Tracer, site: str, rate: float | None) -> Draw | None:
    number = 0 if net.layer is None else SITES_A_LAYER * (net.layer + 1) + SITES.index(site)
    if not rate or keep_threshold(rate) == KEEP_ALL:
        return None
    if number >> SITE_BITS:
        raise CastironError(f"Dropout can number {(1 << SITE_BITS) // SITES_A_LAYER - 1} layers at most. Set it to 0.")
    return Draw(keep_threshold(rate), number)


def dropout(net: Tracer, site: str, x: BufferSpec, rate: float | None) -> BufferSpec:
    if not (draw := _draw(net, site, rate)):
        return x
    places = net["positions"], net["samples"], net["dropout_key"]
    mask = net.apply(f"{site}_mask", DropoutMask(draw, fixed(x.shape[1])), *places)
    return net.apply(f"{site}_dropped", Dropout(draw.scale), x, mask)


def _lora_hidden(net: Tracer, x: BufferSpec, weight: str) -> BufferSpec | None:
    if not net.config.lora or not (down := net.get(f"{weight}_lora_a")):
        return None
    owner = net.graph.buffers[net.graph.owner(down.name)].short_name.removesuffix("_lora_a")
    if shared := net.get(f"{owner}_lora_scaled"):  # The parts of one stored weight have one.
        return shared
    hidden = net.apply(f"{owner}_lora_hidden", _LOW_RANK, dropout(net, owner, x, net.config.dropout.lora), down)
    return net.map(f"{owner}_lora_scaled", times(net.config.lora.scale), hidden)


def linear(net: Tracer, name: str, x: BufferSpec, weight: str, bias: str) -> BufferSpec:
    # With an adapter's halves on either side of the weight, one half is ready in time in both directions.
    hidden = _lora_hidden(net, x, weight)
    y = net.apply(f"{name}_product" if hidden or net.get(bias) else name, Matmul(), x, net[weight])
    if net.get(bias):
        y = net.map(f"{name}_biased" if hidden else name, add, y, net[bias])
    if hidden:
        y = net.map(name, add, y, net.apply(f"{weight}_lora_out", _LOW_RANK, hidden, net[f"{weight}_lora_b"]))
    return y


def norm(net: Tracer, prefix: str, x: BufferSpec) -> BufferSpec:
    """Over each row, or each head if the gain is that short. A model without this gain has no such norm."""
    config, gamma, beta = net.config, net.get(f"{prefix}_gamma"), net.get(f"{prefix}_beta")
    if not gamma:
        return x
    head_dim = 0 if gamma.shape == x.shape[1:] else config.head_dim
    x = net.apply(f"{prefix}_normalized", Normalize(config.norm_epsilon, config.layer_norm, head_dim), x)
    scaling = multiply_above_one if config.gains_above_one else multiply
    x = net.map(f"{prefix}_scaled" if beta else f"{prefix}_output", scaling, x, gamma)
    return net.map(f"{prefix}_output", add, x, beta) if beta else x


def _rope_kind(config: Config, layer: int) -> str | None:
    if not config.rotation or layer in config.unrotated:
        return None
    return "local_rope" if config.local_rotation and layer in config.windows else "rope"


def attention(net: Tracer, x: BufferSpec) -> BufferSpec:
    config, layer = net.config, net.layer or 0
    q, k, v = (linear(net, name, x, f"w{name}", f"b{name}") for name in "qkv")
    q, k, window = norm(net, "q_norm", q), norm(net, "k_norm", k), config.windows.get(layer)
    if kind := _rope_kind(config, layer):
        turns = net[f"{kind}_turns"]
        q = net.apply("q_rope", Rope(config.head_dim), q, turns)
        k = net.apply("k_rope", Rope(config.head_dim), k, turns)
    scale, band = config.attention_scale(layer), Band(window - 1 if window else None, 0)
    if net.get("k_cache"):
        places = [net[name] for name in ("positions", "seats", "page_table")]
        keys = net.apply("k_cache_written", CacheWrite(), k, net["k_cache"], *places)
        values = net.apply("v_cache_written", CacheWrite(), v, net["v_cache"], *places)
        inputs = q, keys, values, *places, net["first_rows"]
        mixed = net.apply("attn_output attn_scores attn_probs", Attention(scale, CONTEXT, band), *inputs)
    else:
        places = [net[name] for name in ("positions", "lengths", "samples", "dropout_key")]
        draw = _draw(net, "attn_probs", net.config.dropout.attention)
        op = SelfAttention(scale, net.config.head_dim, net.attention_dtype, draw, CONTEXT, band)
        mixed = net.apply("attn_output attn_log_sums", op, q, k, v, *places)
    projected = linear(net, "proj_output", mixed, "wo", "bo")
    net.alias("attn_out", mixed)
    net.alias("proj_out", projected)
    return projected


def mlp(net: Tracer, x: BufferSpec) -> BufferSpec:
    activation = net.config.activation
    gate = linear(net, "mlp_gate_out", x, "mlp_gate_w", "mlp_gate_b") if net.config.gated_mlp else None
    up = linear(net, "mlp_up_out", x, "mlp_up_w", "mlp_up_b")
    hidden = net.map("mlp_act_out", gated(activation), gate, up) if gate else net.map("mlp_act_out", activation, up)
    return linear(net, "mlp_down_out", hidden, "mlp_down_w", "mlp_down_b")


def pre_norm_layer(net: Tracer, x: BufferSpec) -> BufferSpec:
    rate = net.config.dropout.residual
    mixed = norm(net, "proj_norm", attention(net, norm(net, "ln1", x)))
    x = net.map("residual1", add, x, dropout(net, "proj_output", mixed, rate))
    recalled = norm(net, "mlp_norm", mlp(net, norm(net, "ln2", x)))
    return net.map("residual2", add, x, dropout(net, "mlp_down_out", recalled, rate))


def embed(net: Tracer) -> BufferSpec:
    ids = net["token_ids"]
    if drawn := net.get("drawn"):
        ids = net.apply("recalled_ids", Recall(), ids, net["seats"], drawn)
    x = net.apply("embedded_tokens", Gather(), net["token_embedding"], ids)
    if net.config.embedding_scale != 1:
        x = net.map("embedded_scaled", times(net.config.embedding_scale), x)
    for kind in dict.fromkeys(filter(None, (_rope_kind(net.config, layer) for layer in range(net.config.layers)))):
        net.apply(f"{kind}_turns", Gather(), net[f"{kind}_table"], net["positions"])
    if not net.config.rotation:
        x = net.map(
            "embedded", add, x, net.apply("embedded_positions", Gather(), net["position_embedding"], net["positions"])
        )
    return dropout(net, "embedded", x, net.config.dropout.embedding)


def loss(net: Tracer, x: BufferSpec, chunks: Sequence[Dim]) -> None:
    """The predicting tokens are taken a chunk at a time, so the full logits never exist."""
    x = norm(net, "final", x)
    for index, size in enumerate(chunks):
        rows, targets = (BufferSpec(f"{name}{index}", Role.INPUT, (size,), I32) for name in ("loss_rows", "targets"))
        net.graph.declare([rows, targets])
        logits = net.apply(f"logits{index}", _HEAD, net.apply(f"predictors{index}", Gather(), x, rows), net["lm_head"])
        net.apply(f"losses{index} log_sums{index}", CrossEntropy(), logits, targets, role=Role.OUTPUT)


def predict(net: Tracer, x: BufferSpec) -> None:
    x = net.apply("final_input", Gather(), x, net["output_rows"])
    logits = net.apply("logits", _HEAD, norm(net, "final", x), net["lm_head"], role=Role.OUTPUT)
    inputs = ("output_rows", "positions", "samplers", "settings", "seeds", "history", "allowed")
    tokens = net.apply("next_tokens next_logprobs", Sample(), logits, *map(net.__getitem__, inputs), role=Role.OUTPUT)
    places = net["output_rows"], net["samplers"]
    net.apply("drawn_written history_written", Remember(), net["drawn"], net["history"], tokens, *places)
