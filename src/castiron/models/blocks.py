"""The forward pass that the families share. Every activation is [tokens, width]."""

from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.functions import add, gated, multiply
from castiron.models.buffers import CONTEXT
from castiron.models.tracer import Tracer
from castiron.primitives import Attention, CacheWrite, Gather, Matmul, Normalize, Rope, Sample


def linear(net: Tracer, name: str, x: BufferSpec, weight: str, bias: str) -> BufferSpec:
    if net.get(bias) is None:
        return net.apply(name, Matmul(), x, net[weight])
    return net.map(name, add, net.apply(f"{name}_product", Matmul(), x, net[weight]), net[bias])


def norm(net: Tracer, prefix: str, x: BufferSpec) -> BufferSpec:
    x = net.apply(f"{prefix}_normalized", Normalize(net.config.norm_epsilon, net.config.layer_norm), x)
    beta = net.get(f"{prefix}_beta")
    x = net.map(f"{prefix}_scaled" if beta else f"{prefix}_output", multiply, x, net[f"{prefix}_gamma"])
    return net.map(f"{prefix}_output", add, x, beta) if beta else x


def attention(net: Tracer, x: BufferSpec) -> BufferSpec:
    q, k, v = (linear(net, name, x, f"w{name}", f"b{name}") for name in "qkv")
    if turns := net.get("rope_turns"):
        q = net.apply("q_rope", Rope(net.config.head_dim), q, turns)
        k = net.apply("k_rope", Rope(net.config.head_dim), k, turns)
    places = net["positions"], net["seats"], net["page_table"]
    keys = net.apply("k_cache_written", CacheWrite(), k, net["k_cache"], *places)
    values = net.apply("v_cache_written", CacheWrite(), v, net["v_cache"], *places)
    op = Attention(net.config.attention_scale(net.layer or 0), CONTEXT)
    mixed = net.apply("attn_output attn_scores attn_probs", op, q, keys, values, *places)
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
    x = net.map("residual1", add, x, attention(net, norm(net, "ln1", x)))
    return net.map("residual2", add, x, mlp(net, norm(net, "ln2", x)))


def embed(net: Tracer) -> BufferSpec:
    x = net.apply("embedded_tokens", Gather(), net["token_embedding"], net["token_ids"])
    if table := net.get("rope_table"):
        net.apply("rope_turns", Gather(), table, net["positions"])
        return x
    learned = net.apply("embedded_positions", Gather(), net["position_embedding"], net["positions"])
    return net.map("embedded", add, x, learned)


def predict(net: Tracer, x: BufferSpec) -> None:
    x = net.apply("final_input", Gather(), x, net["output_rows"])
    # Rounding the head's input to 8 bits would cost as much accuracy as rounding every weight in the model.
    logits = net.apply("logits", Matmul(precise=True), norm(net, "final", x), net["lm_head"], role=Role.OUTPUT)
    inputs = ("output_rows", "positions", "seats", "settings", "seeds", "history", "allowed")
    net.apply("next_tokens next_logprobs", Sample(), logits, *(net[name] for name in inputs), role=Role.OUTPUT)
