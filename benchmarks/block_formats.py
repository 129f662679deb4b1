"""Times an 8B shape, from GGUF files of random blocks: loading, memory, and each format's speed beside the first.

It writes each file to a temporary folder: 15 GiB for BF16, and under 5 GiB for a 4-bit one.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

import castiron
from benchmarks.checkpoints import SHAPE_1B, SHAPE_8B, Checkpoint
from benchmarks.table import figure, print_cells, print_titles, speed_ratio
from castiron import formats

SHAPES = {each.name: each for each in (SHAPE_8B, SHAPE_1B)}


def _format_of(file_type: str, module: str, layer: int) -> str:
    """As llama.cpp mixes them."""
    if file_type == "BF16":
        return "bf16"
    finer = module == "output" or (file_type.endswith("_M") and module in ("attn_v", "ffn_down") and layer % 2)
    return "q6_k" if finer else file_type.removesuffix("_M").lower()


def _random_rows(name: str, shape: tuple[int, int]) -> np.ndarray:
    dtype, random = formats.WEIGHT_DTYPES[name], np.random.default_rng(0)
    if dtype.block == 1:
        rows = formats.encode(random.standard_normal((61, shape[1]), np.float32) * 0.02, dtype)
    else:
        rows = random.integers(256, size=(61, dtype.nbytes(shape[1])), dtype=np.uint8).view(dtype.item)
        for half in (each for each in dtype.item.names if dtype.item[each] == np.float16):
            rows[half] = random.choice([-0.02, 0.02], rows.shape) / dtype.block
    return np.resize(rows.view(np.uint8), (shape[0], dtype.nbytes(shape[1])))


def write(model: Checkpoint, file_type: str, path: Path) -> Path:
    shape, writer = argparse.Namespace(**model.shape), gguf.GGUFWriter(path, "llama")
    embed, hidden, layers = shape.hidden_size, shape.intermediate_size, shape.num_hidden_layers
    keys = {"context_length": 8192, "embedding_length": embed, "feed_forward_length": hidden, "block_count": layers}
    keys |= {"attention.head_count": shape.num_attention_heads, "attention.head_count_kv": shape.num_key_value_heads}
    for key, value in keys.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    shared, gains = embed // shape.num_attention_heads * shape.num_key_value_heads, np.ones(embed, np.float32)
    block = dict(attn_q=(embed, embed), attn_k=(shared, embed), attn_v=(shared, embed), attn_output=(embed, embed))
    block |= dict(ffn_gate=(hidden, embed), ffn_up=(hidden, embed), ffn_down=(embed, hidden))
    matrices = [("", 0, module, (shape.vocab_size, embed)) for module in ("token_embd", "output")]
    matrices += [(f"blk.{layer}.", layer, *each) for layer in range(layers) for each in block.items()]
    made = {}
    for prefix, layer, module, size in matrices:
        if (key := (_format_of(file_type, module, layer), size)) not in made:
            made[key] = _random_rows(*key)
        writer.add_tensor(f"{prefix}{module}.weight", made[key], raw_dtype=gguf.GGMLQuantizationType[key[0].upper()])
    for norm in ["output", *(f"blk.{layer}.{kind}" for layer in range(layers) for kind in ("attn", "ffn"))]:
        writer.add_tensor(f"{norm}_norm.weight", gains)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _seconds(model: castiron.Model, prompt: int, new: int) -> float:
    """With new tokens, the time for them alone."""
    marks = [time.perf_counter()]
    for count in (1, 1 + new)[: 1 + bool(new)]:
        model.generate(list(range(prompt)), count, ignore_eos=True, speculate=False)
        marks.append(time.perf_counter())
    return np.diff(marks, 1 + bool(new)).item()


def compare(files: dict[str, Path], device: str, rounds: int) -> None:
    models, notes = {}, {}
    work = [(16, 128), (2048, 0)] if device == "cuda" else [(1, 16), (64, 0)]
    for name, path in files.items():
        start = time.perf_counter()
        models[name] = castiron.load(path, device, context=4096, prefix_cache=False)
        loading, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        sizes = path.stat().st_size, len(models[name].plan.regions["weights"])
        notes[name] = [*(f"{each / 2**30:.2f}" for each in sizes), f"{peak:.2f}", f"{loading:.1f}"]
    turns = [{name: [_seconds(x, *each) for each in work] for name, x in models.items()} for _ in range(2 + rounds)][2:]
    print_titles(
        ["file, GiB", "weights, GiB", "host's peak so far, GiB", "load, s", "decode", "ratio", "prefill", "ratio"]
    )
    for name in models:
        for index, (prompt, new) in enumerate(work):
            own, first = ([turn[each][index] for turn in turns] for each in (name, next(iter(models))))
            notes[name] += [figure(own, new or prompt), speed_ratio(own, first)]
        print_cells([name, *notes[name]])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.block_formats", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shape", choices=SHAPES, default="8B")
    parser.add_argument("--types", nargs="+", help="default: Q4_K_M, and on a GPU first BF16 and Q4_0")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    types = options.types or ["BF16", "Q4_0"] * (options.device == "cuda") + ["Q4_K_M"]
    with tempfile.TemporaryDirectory() as folder:
        files = {each: write(SHAPES[options.shape], each, Path(folder, each)) for each in types}
        compare(files, options.device, options.rounds)


if __name__ == "__main__":
    main()
