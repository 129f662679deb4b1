"""Small graphs of awkward sizes, for every primitive. Each back end must agree with the reference on all of them."""

from dataclasses import dataclass, field

import numpy as np

from castiron import formats
from castiron.ir import functions
from castiron.ir.buffers import BufferSpec, Role
from castiron.ir.dims import Dim
from castiron.ir.dtypes import BF16, F32, I32
from castiron.ir.formula import trace
from castiron.ir.graph import Graph
from castiron.ir.philox import keep_threshold
from castiron.primitives import (
    LAST_DRAWN,
    PAGE_TOKENS,
    AddAt,
    AddRows,
    AddSquares,
    Attention,
    Band,
    CacheWrite,
    CrossEntropy,
    CrossEntropyGradient,
    Draw,
    Dropout,
    DropoutMask,
    Gather,
    Map,
    Matmul,
    Normalize,
    NormalizeGradient,
    Pack,
    Recall,
    Remember,
    Rope,
    Sample,
    SelfAttention,
    SelfAttentionGradient,
)
from castiron.runtime.compile import compile
from castiron.runtime.program import Program

ROWS, SEQUENCES = Dim("rows"), Dim("sequences")
TOLERANCES = {"f32": 2e-6, "f16": 2e-6, "bf16": 6e-3, "q8_0": 1.2e-2}
BLOCKS = [dtype.name for dtype in formats.BLOCK_FORMATS]


def random_blocks(name, shape, random):
    """Every bit is random, except that the f16s are modest."""
    dtype = formats.WEIGHT_DTYPES[name]
    blocks = random.integers(256, size=(shape[0], dtype.nbytes(shape[1])), dtype=np.uint8).view(dtype.item)
    for half in (each for each in dtype.item.names if dtype.item[each] == np.float16):
        blocks[half] = random.uniform(0.5, 1, blocks.shape) * random.choice([-1, 1], blocks.shape) / dtype.block
    return blocks


@dataclass
class Case:
    """`steps` holds the inputs of each step. Their lengths are the step's sizes."""

    tolerance: float = TOLERANCES["f32"]
    floor: float = 0.0  # Of the size that a row's error is measured against, for rows that cancel to nothing.
    graph: Graph = field(default_factory=Graph)
    weights: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def declare(self, name, role, shape, dtype=F32):
        self.graph.declare([BufferSpec(name, role, shape, dtype)])
        return self.graph.buffers[name]

    def weight(self, shape, dtype="f32", values=None):
        name = f"weight{len(self.weights)}"
        self.weights[name] = self.normal(*shape) if values is None else values
        return self.declare(name, Role.WEIGHT, shape, formats.WEIGHT_DTYPES[dtype])

    def rows(self, name, width, counts, scale=1.0):
        self.steps = self.steps or [{} for _ in counts]
        for step, count in zip(self.steps, counts, strict=True):
            step[name] = self.normal(count, width) * np.float32(scale)
        return self.declare(name, Role.INPUT, (ROWS, width))

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def apply(self, op, *inputs, output=False):
        op = op if hasattr(op, "infer") else Map(trace(op, len(inputs)))
        names = [f"node{len(self.graph.nodes)}_{i}" for i in range(len(op.infer(*inputs)))]
        first, *_ = self.graph.apply(op, inputs, names, role=Role.OUTPUT if output else Role.ACTIVATION)
        return first

    def output(self, *buffers):
        self.graph.buffers.update({each.name: each._replace(role=Role.OUTPUT) for each in buffers})

    def _sizes(self, step):
        leading = {self.graph.buffers[name].shape[0]: len(values) for name, values in step.items()}
        return {dim: count for dim, count in leading.items() if isinstance(dim, Dim)}

    def run(self, backend):
        sizes = list(map(self._sizes, self.steps))
        bounds = {dim: max(each[dim] for each in sizes) for dim in sizes[0]}
        program = Program(compile(self.graph, backend, bounds, guard=True))
        for name, values in self.weights.items():
            program.executable.store(name, values, 0)
        outputs = [spec for spec in self.graph.buffers.values() if spec.role is Role.OUTPUT]
        results = []
        for step, size in zip(self.steps, sizes, strict=True):
            for name, values in step.items():
                program.input(name)[: len(values)] = values
            program.run(size)
            results += [program.read(spec.name, size.get(spec.shape[0])).copy() for spec in outputs]
        return results


def activations():
    case = Case()
    x = case.rows("x", 37, [1, 300], scale=8)
    for function in (functions.relu, functions.silu, functions.gelu, functions.gelu_tanh):
        case.apply(function, x, output=True)
    return case


def norm(width, centered):
    case = Case()
    x = case.apply(functions.add, case.rows("x", width, [1, 19]), case.weight((width,)))
    case.apply(functions.multiply, case.apply(Normalize(1e-5, centered), x), case.weight((width,)), output=True)
    return case


def head_norm(head_dim):
    """With a gain that repeats along the row, forward into RoPE and backward."""
    case, op, counts = Case(1e-5), Normalize(1e-5, False, head_dim), [1, 70]
    x, incoming = (case.rows(name, 3 * head_dim, counts) for name in ("x", "incoming"))
    gain, turns = case.weight((head_dim,)), case.rows("turns", head_dim, counts)
    case.apply(Rope(head_dim), case.apply(functions.multiply, case.apply(op, x), gain), turns, output=True)
    case.apply(NormalizeGradient(op), x, case.apply(functions.multiply, incoming, gain), output=True)
    return case


def rope(head_dim):
    case = Case()
    case.apply(Rope(head_dim), case.rows("x", 3 * head_dim, [5]), case.rows("turns", head_dim, [5]), output=True)
    return case


def gather(dtype, width, source="f32", transposed=False):
    case = Case(tolerance=0, steps=[{"ids": np.array([0, 76, 31, 32, 76])}])
    values = case.normal(77, width) * np.logspace(-8, 4, 77, dtype=np.float32)[:, None]  # Down to f16's subnormals.
    stored = formats.encode(values, formats.WEIGHT_DTYPES[source])
    table = case.weight((77, width), dtype, np.asfortranarray(stored) if transposed else stored)
    case.apply(Gather(), table, case.declare("ids", Role.INPUT, (ROWS,), I32), output=True)
    return case


def matmul(dtype, depth, columns, counts=(1, 2, 5, 7, 13, 301), precise=False):
    case = Case(1e-4 if precise else TOLERANCES[dtype])
    case.apply(Matmul(precise), case.rows("x", depth, counts), case.weight((columns, depth), dtype), output=True)
    return case


def stored_blocks(dtype, depth=768):
    """Every use of a file's blocks: look-up, products of one row and of more, a head, and an input's gradient."""
    case, counts = Case(TOLERANCES["q8_0"]), (1, 7, 80)
    x, incoming = case.rows("x", depth, counts), case.rows("incoming", 45, counts)
    weight = case.weight((45, depth), dtype, random_blocks(dtype, (45, depth), case.random))
    for step, count in zip(case.steps, counts, strict=True):
        step["ids"] = case.random.integers(45, size=count)
    case.apply(Gather(), weight, case.declare("ids", Role.INPUT, (ROWS,), I32), output=True)
    for precise in (False, True):
        case.apply(Matmul(precise), x, weight, output=True)
    case.apply(Matmul(), incoming, case.apply(Pack(BF16, transposed=True), weight), output=True)
    return case


def largest_codes():
    """Byte products that saturate would show here."""
    case = Case(1e-6)
    x = case.rows("x", 64, [9])
    case.steps[0]["x"] = np.sign(case.steps[0]["x"]) * 127
    case.steps[0]["x"][:2] = [[127], [-127]]
    weights = np.sign(case.normal(40, 64)) * 127
    weights[:2] = [[127], [-127]]
    case.apply(Matmul(), x, case.weight((40, 64), "q8_0", weights), output=True)
    return case


def gated_mlp(dtype):
    case = Case(3 * TOLERANCES[dtype])
    x = case.rows("x", 96, [1, 29])
    normed = case.apply(functions.multiply, case.apply(Normalize(1e-5, False), x), case.weight((96,)))
    gate, up = (case.apply(Matmul(), normed, case.weight((160, 96), dtype)) for _ in range(2))
    hidden = case.apply(functions.gated(functions.silu), case.apply(functions.add, gate, case.weight((160,))), up)
    case.apply(functions.add, x, case.apply(Matmul(), hidden, case.weight((96, 160), dtype)), output=True)
    return case


def attention(dtype, heads, kv_heads, head_dim, before=None):
    """Two sequences on scattered pages: long chunks, then steps of few tokens across page and span ends."""
    case = Case(2 * TOLERANCES[dtype])
    chunks, lengths = [(251, 3), (4, 60), (1, 1), (1, 0), (300, 1), (2, 3), (0, 1)], [0, 0]
    counts = [sum(chunk) for chunk in chunks]
    q = case.rows("q", heads * head_dim, counts)
    k, v = (case.rows(name, kv_heads * head_dim, counts) for name in "kv")
    table = case.random.permutation(20).reshape(2, 10)
    for step, chunk in zip(case.steps, chunks, strict=True):
        step["positions"] = np.concatenate([np.arange(n) + start for n, start in zip(chunk, lengths, strict=True)])
        step["seats"], step["page_table"] = np.repeat([0, 1], chunk), table
        step["first_rows"] = np.flatnonzero(np.diff(step["seats"], prepend=-1))
        lengths = np.add(lengths, chunk)
    places = [case.declare(name, Role.INPUT, (ROWS,), I32) for name in ("positions", "seats")]
    places.append(case.declare("page_table", Role.INPUT, table.shape, I32))
    shape, stored_as = (kv_heads, 20 * PAGE_TOKENS, head_dim), formats.WEIGHT_DTYPES[dtype]
    keys, values = (
        case.apply(CacheWrite(), x, case.declare(f"{x.name}_cache", Role.STATE, shape, stored_as), *places)
        for x in (k, v)
    )
    first_rows = case.declare("first_rows", Role.INPUT, (SEQUENCES,), I32)
    mixed = case.apply(
        Attention(head_dim**-0.5, 10 * PAGE_TOKENS, Band(before, 0)), q, keys, values, *places, first_rows
    )
    case.output(mixed)
    return case


def sample(vocab, rows=200):
    settings = np.array(
        [
            (0, 0, 1, 0, 1, 0, 0),
            (0, 0, 1, 0, 1.5, 2, 0.5),
            (1, 0, 1, 0, 1, 0, 0),
            (0.7, 5, 1, 0, 1, 0, 0),
            (1.3, 0, 0.8, 0, 1, 0, 0),
            (1, 0, 1, 0.2, 1, 0, 0),
            (2, 20, 0.6, 0.01, 1.2, 0.3, 0.1),
            (1, 1, 1, 0, 1, 0, 0),
            (1, 0, 0, 0, 1, 0, 0),
            (1e-20, 10**6, 1, 0, 1, 0, 0),
        ]
    )
    case, seats = Case(), len(settings)
    logits = case.rows("logits", vocab, [rows], scale=2)
    case.steps[0]["logits"][::3] = case.steps[0]["logits"][::3].round()  # Ties.
    integers = case.random.integers
    given = {
        "output_rows": case.random.permutation(rows),
        "positions": integers(10_000, size=rows),
        "seats": np.arange(rows) % seats,
        "settings": settings,
        "seeds": integers(-(2**31), 2**31, (seats, 2)),
        "history": integers(6, size=(seats, vocab)) * integers(2, size=(seats, vocab)) / 2,
        "allowed": integers(-(2**31), 2**31, (seats, (vocab + 31) // 32)),
    }
    case.steps[0] |= given
    inputs = [
        case.declare(name, Role.INPUT, (ROWS,) if x.ndim == 1 else x.shape, F32 if x.dtype == float else I32)
        for name, x in given.items()
    ]
    case.apply(Sample(), logits, *inputs, output=True)
    return case


def feedback():
    """What one step draws, the next one recalls."""
    first = {"ids": [4, 0, 8], "seats": [2, 0, 3], "tokens": [1, 8, 1], "output_rows": [2, 0, 1]}
    second = {"ids": [LAST_DRAWN, 5], "seats": [2, 3], "tokens": [8, 0], "output_rows": [0, 1]}
    case = Case(0, steps=[first, second])
    ids, seats, tokens, output_rows = (case.declare(name, Role.INPUT, (ROWS,), I32) for name in first)
    drawn, history = case.declare("drawn", Role.STATE, (4,), I32), case.declare("history", Role.STATE, (4, 9))
    case.apply(Recall(), ids, seats, drawn, output=True)
    case.apply(Remember(), drawn, history, tokens, output_rows, seats)
    case.apply(Gather(), case.graph.buffers[case.graph.nodes[-1].outputs[1]], seats, output=True)
    return case


def backward_products(dtype, right="f32"):
    """A weight's gradient, whose depth is the run-time rows, and an input's, through a weight that is in panels."""
    case = Case(TOLERANCES[dtype])
    x, incoming = case.rows("x", 96, [1, 2, 77, 1400]), case.rows("incoming", 45, [1, 2, 77, 1400])
    pack, weight = Pack(formats.WEIGHT_DTYPES[dtype], transposed=True), case.weight((45, 96), right)
    case.apply(Matmul(left_transposed=True), incoming, case.apply(pack, x), output=True)
    case.apply(Matmul(), incoming, case.apply(pack, weight), output=True)
    case.apply(functions.zero, case.apply(Matmul(), x, weight), output=True)
    return case


def training_layer(width, counts):
    """Products that are added to each other, with sums down the columns and a weight's gradient beside them."""
    case, pack = Case(TOLERANCES["bf16"]), Pack(BF16, transposed=True)
    x, y = (case.rows(name, width, counts) for name in "xy")
    first, second = (case.apply(Matmul(), each, case.apply(pack, case.weight((width, width)))) for each in (x, y))
    total = case.apply(functions.silu, case.apply(functions.add, first, second), output=True)
    zeros = case.apply(functions.zero, case.weight((width,)))
    sums = case.apply(AddRows(trace(functions.times(0.01), 1)), zeros, total)
    case.apply(functions.add, case.apply(functions.zero, case.weight((1, width))), sums, output=True)
    case.apply(Matmul(left_transposed=True), x, case.apply(pack, y), output=True)
    return case


def norm_gradient(centered):
    case = Case()
    op = NormalizeGradient(Normalize(1e-3, centered))
    case.apply(op, case.rows("x", 50, [9]), case.rows("incoming", 50, [9]), output=True)
    return case


def sums():
    case = Case()
    x, table = case.rows("x", 70, [1, 200]), case.weight((300, 70))
    for step in case.steps:
        step["ids"] = case.random.integers(5, size=len(step["x"]))
    ids, zeros = case.declare("ids", Role.INPUT, (ROWS,), I32), (case.weight((70,)), case.weight((1,)), table)
    columns, total, rows = (case.apply(functions.zero, each, output=True) for each in zeros)
    case.apply(AddRows(trace(functions.multiply, 2)), columns, x, x)
    case.apply(AddSquares(), total, case.apply(functions.times(0.01), table))
    case.apply(AddAt(), rows, ids, x)
    return case


def cross_entropy():
    case = Case(1e-5)
    logits, targets = case.rows("logits", 203, [7], scale=3), case.declare("targets", Role.INPUT, (ROWS,), I32)
    case.steps[0]["targets"] = np.array([0, 202, 15, 16, 192, 3, 3])
    case.apply(CrossEntropy(), logits, targets, output=True)
    log_sums = case.graph.buffers[case.graph.nodes[-1].outputs[1]]
    case.apply(CrossEntropyGradient(), logits, targets, log_sums, case.weight((1,)), output=True)
    return case


def places(case, lengths):
    """Positions, lengths, samples and the dropout key, for one step."""
    given = {
        "positions": np.concatenate([np.arange(length) for length in lengths]),
        "lengths": np.repeat(lengths, lengths),
        "samples": np.repeat(np.arange(len(lengths)) * 1000, lengths),
        "key": np.array([-5, 2**31 - 1, 77]),
    }
    case.steps[0] |= given
    return [case.declare(name, Role.INPUT, (3,) if name == "key" else (ROWS,), I32) for name in given]


def dropout(rate):
    case, draw = Case(0), Draw(keep_threshold(rate), site=4095)
    x = case.rows("x", 77, [39])
    positions, _, samples, key = places(case, [2, 37])
    case.apply(Dropout(draw.scale), x, case.apply(DropoutMask(draw, 77), positions, samples, key), output=True)
    return case


def self_attention(dtype, heads, kv_heads, head_dim, rate, lengths=(1, 2, 65, 257, 7, 300)):
    case = Case(4 * TOLERANCES[dtype], floor=1.0)
    q, incoming = (case.rows(name, heads * head_dim, [sum(lengths)]) for name in ("q", "incoming"))
    k, v = (case.rows(name, kv_heads * head_dim, [sum(lengths)]) for name in "kv")
    case.steps[0] = {name: formats.rounded(each, formats.WEIGHT_DTYPES[dtype]) for name, each in case.steps[0].items()}
    draw = Draw(keep_threshold(rate), site=17) if rate else None
    op, inputs = (
        SelfAttention(head_dim**-0.5, head_dim, formats.WEIGHT_DTYPES[dtype], draw, max(lengths)),
        (q, k, v, *places(case, lengths)),
    )
    case.apply(op, *inputs, output=True)
    case.apply(
        SelfAttentionGradient(op), incoming, *case.graph.specs(case.graph.nodes[-1].outputs), *inputs, output=True
    )
    return case


CASES = [
    *((backward_products, *types) for types in (("f32", "f32"), ("bf16", "bf16"), ("bf16", "q8_0"), ("f32", "f16"))),
    (training_layer, 136, (1, 300)),
    (norm_gradient, False),
    (norm_gradient, True),
    (sums,),
    (cross_entropy,),
    (dropout, 0.3),
    (dropout, 1.0),
    (self_attention, "f32", 6, 2, 9, 0.2),
    (self_attention, "f32", 1, 1, 16, 0, (1300, 3)),
    (self_attention, "bf16", 7, 1, 64, 0),
    (self_attention, "bf16", 2, 2, 81, 0.1),
    (activations,),
    (norm, 100, False),
    (norm, 7, True),
    (head_norm, 6),
    (head_norm, 32),
    (head_norm, 80),
    (rope, 6),
    (rope, 80),
    *((gather, dtype, 96) for dtype in TOLERANCES),
    (gather, "bf16", 45, "f16", True),
    (gather, "bf16", 46, "bf16", True),
    (gather, "q8_0", 64, "bf16", True),
    *((matmul, dtype, 96, 77) for dtype in TOLERANCES),
    (matmul, "f32", 1, 1),
    (matmul, "q8_0", 64, 7, (3,)),
    (matmul, "bf16", 45, 33),
    (matmul, "bf16", 3602, 40, (1, 130)),
    (matmul, "q8_0", 6432, 40, (1, 130)),
    (matmul, "q8_0", 96, 77, (1, 8), True),
    (largest_codes,),
    (gather, "q4_0", 96),
    *((stored_blocks, dtype) for dtype in BLOCKS),
    (stored_blocks, "q5_0", 96),
    *((gated_mlp, dtype) for dtype in ("f32", "bf16", "q8_0")),
    (attention, "f32", 6, 2, 24),
    (attention, "bf16", 7, 1, 64),
    (attention, "bf16", 2, 2, 80),
    (attention, "bf16", 3, 3, 9),
    (attention, "bf16", 2, 1, 16, 7),
    (attention, "f32", 2, 1, 16, 270),
    (feedback,),
    (sample, 45),
    (sample, 1024),
]
