"""The weights, state and inputs of a decoder. Tracing derives every other buffer."""

from functools import partial

import numpy as np

from castiron.ir.buffers import BufferSpec, Mode, Role, Scope
from castiron.ir.dims import Dim, Sizes
from castiron.ir.dtypes import F32, I32, DType
from castiron.models.config import Config
from castiron.primitives import PAGE_TOKENS, Setting

# Fixed by the config.
VOCAB, EMBED, HIDDEN, POSITIONS = map(Dim, ("vocab", "embed", "hidden", "positions"))
HEADS, KV_HEADS, HEAD_DIM, RANK = map(Dim, ("heads", "kv_heads", "head_dim", "rank"))
# Fixed at load, yet left symbolic so that the same kernels serve every setting.
CONTEXT, CACHE_TOKENS, SEATS = map(Dim, ("context", "cache_tokens", "seats"))
# New at each step: its tokens, the sequences that they belong to, and the tokens that get logits.
TOKENS, SEQUENCES, OUTPUTS = map(Dim, ("tokens", "sequences", "outputs"))

# Stand-ins for the types that are chosen at load.
MATRIX, ADAPTER, CACHE = (DType(name, np.dtype(np.void)) for name in ("matrix", "adapter", "cache"))


def config_sizes(config: Config) -> Sizes:
    return {
        VOCAB: config.vocab,
        EMBED: config.embed,
        HIDDEN: config.hidden,
        POSITIONS: config.max_context,
        HEADS: config.heads,
        KV_HEADS: config.kv_heads,
        HEAD_DIM: config.head_dim,
        RANK: config.lora.rank if config.lora else 0,
    }


def generating(config: Config, mode: Mode) -> bool:
    return mode is Mode.GENERATE


def training(config: Config, mode: Mode) -> bool:
    return mode is Mode.TRAIN


def has_lora(config: Config, mode: Mode) -> bool:
    return config.lora is not None


def uses_rope(config: Config, mode: Mode) -> bool:
    return config.rotation is not None


def learns_positions(config: Config, mode: Mode) -> bool:
    return config.rotation is None


def ties_head(config: Config, mode: Mode) -> bool:
    return config.tied_head


def has_own_head(config: Config, mode: Mode) -> bool:
    return not config.tied_head


def uses_layer_norm(config: Config, mode: Mode) -> bool:
    return config.layer_norm


def has_attention_bias(config: Config, mode: Mode) -> bool:
    return config.attention_bias


def has_projection_bias(config: Config, mode: Mode) -> bool:
    return config.projection_bias


def has_local_rope(config: Config, mode: Mode) -> bool:
    return config.local_rotation is not None


def has_head_norms(config: Config, mode: Mode) -> bool:
    return config.head_norms


def has_branch_norms(config: Config, mode: Mode) -> bool:
    return config.branch_norms


def has_mlp_bias(config: Config, mode: Mode) -> bool:
    return config.mlp_bias


def has_gate(config: Config, mode: Mode) -> bool:
    return config.gated_mlp


def has_gate_bias(config: Config, mode: Mode) -> bool:
    return config.gated_mlp and config.mlp_bias


_input = partial(BufferSpec, role=Role.INPUT, dtype=I32)
_sampler_input = partial(BufferSpec, role=Role.INPUT, condition=generating)
_sampler_state = partial(BufferSpec, role=Role.STATE, condition=generating)
_weight = partial(BufferSpec, role=Role.WEIGHT)
_gain = partial(_weight, scope=Scope.LAYER, shape=(EMBED,))
_matrix = partial(_weight, scope=Scope.LAYER, dtype=MATRIX)
_bias = partial(_weight, scope=Scope.LAYER, optional=True)
_cache = partial(BufferSpec, role=Role.STATE, scope=Scope.LAYER, dtype=CACHE, condition=generating)

DECODER: tuple[BufferSpec, ...] = (
    _input("token_ids", shape=(TOKENS,)),
    _input("positions", shape=(TOKENS,)),
    _input("lengths", shape=(TOKENS,), condition=training),
    _input("samples", shape=(TOKENS,), condition=training),
    _input("dropout_key", shape=(3,), condition=training),
    _input("loss_scale", shape=(1,), dtype=F32, condition=training),
    _input("seats", shape=(TOKENS,), condition=generating),
    _input("page_table", shape=(SEATS, CONTEXT.ceil_div(PAGE_TOKENS)), condition=generating),
    _input("first_rows", shape=(SEQUENCES,), condition=generating),
    _input("output_rows", shape=(OUTPUTS,), condition=generating),
    _sampler_input("samplers", shape=(TOKENS,), dtype=I32),  # The seat whose settings and history follow each token.
    _sampler_input("settings", shape=(SEATS, len(Setting))),
    _sampler_input("seeds", shape=(SEATS, 2), dtype=I32),
    _sampler_state("drawn", shape=(SEATS,), dtype=I32),
    _sampler_state("history", shape=(SEATS, VOCAB)),
    _sampler_state("allowed", shape=(SEATS, VOCAB.ceil_div(32)), dtype=I32),
    _weight("token_embedding", shape=(VOCAB, EMBED), dtype=MATRIX),
    _weight("position_embedding", shape=(POSITIONS, EMBED), condition=learns_positions),
    _weight("rope_table", shape=(CONTEXT, HEAD_DIM), condition=uses_rope),
    _weight("local_rope_table", shape=(CONTEXT, HEAD_DIM), condition=has_local_rope),
    _weight("final_gamma", shape=(EMBED,)),
    _weight("final_beta", shape=(EMBED,), optional=True, condition=uses_layer_norm),
    _weight("lm_head", shape=(VOCAB, EMBED), dtype=MATRIX, alias_of="token_embedding", condition=ties_head),
    _weight("lm_head", shape=(VOCAB, EMBED), dtype=MATRIX, condition=has_own_head),
    _gain("ln1_gamma"),
    _bias("ln1_beta", shape=(EMBED,), condition=uses_layer_norm),
    _matrix("wq", shape=(HEADS * HEAD_DIM, EMBED)),
    _matrix("wk", shape=(KV_HEADS * HEAD_DIM, EMBED)),
    _matrix("wv", shape=(KV_HEADS * HEAD_DIM, EMBED)),
    _bias("bq", shape=(HEADS * HEAD_DIM,), condition=has_attention_bias),
    _bias("bk", shape=(KV_HEADS * HEAD_DIM,), condition=has_attention_bias),
    _bias("bv", shape=(KV_HEADS * HEAD_DIM,), condition=has_attention_bias),
    _gain("q_norm_gamma", shape=(HEAD_DIM,), condition=has_head_norms),
    _gain("k_norm_gamma", shape=(HEAD_DIM,), condition=has_head_norms),
    _cache("k_cache", shape=(KV_HEADS, CACHE_TOKENS.aligned(PAGE_TOKENS), HEAD_DIM)),
    _cache("v_cache", shape=(KV_HEADS, CACHE_TOKENS.aligned(PAGE_TOKENS), HEAD_DIM)),
    _matrix("wo", shape=(EMBED, HEADS * HEAD_DIM)),
    _bias("bo", shape=(EMBED,), condition=has_projection_bias),
    _gain("proj_norm_gamma", condition=has_branch_norms),
    _gain("ln2_gamma"),
    _bias("ln2_beta", shape=(EMBED,), condition=uses_layer_norm),
    _matrix("mlp_gate_w", shape=(HIDDEN, EMBED), condition=has_gate),
    _bias("mlp_gate_b", shape=(HIDDEN,), condition=has_gate_bias),
    _matrix("mlp_up_w", shape=(HIDDEN, EMBED)),
    _bias("mlp_up_b", shape=(HIDDEN,), condition=has_mlp_bias),
    _matrix("mlp_down_w", shape=(EMBED, HIDDEN)),
    _bias("mlp_down_b", shape=(EMBED,), condition=has_mlp_bias),
    _gain("mlp_norm_gamma", condition=has_branch_norms),
)

# What a layer may hold, in some family. A plan answers None for those that a model lacks.
LAYER_NAMES = frozenset(
    {spec.name for spec in DECODER if spec.scope is Scope.LAYER} | {"q_rope", "k_rope", "mlp_gate_out"}
)
