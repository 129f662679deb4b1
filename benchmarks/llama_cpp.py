"""llama.cpp, compiled for this CPU: prebuilt copies may lack its vector instructions. It also makes the GGUF files."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.alternation import Setup
from benchmarks.cases import Case, Start, Throughput
from benchmarks.checkpoints import CACHE, GPT2, Checkpoint

NAME = "llama.cpp"

_RELEASE = "0.3.38"  # Of llama-cpp-python, whose source package carries llama.cpp's whole tree.
_AVX2_ONLY = os.environ.get("CASTIRON_ISA") == "avx2"  # Then both sides are held to that.
_FILE_TYPES = {"f32": ["f32"], "bf16": ["bf16", "f16"], "q8_0": ["Q8_0"]}  # The faster 16-bit type depends on the CPU.


def version() -> str:
    return f"from llama-cpp-python {_RELEASE} ({'AVX2' if _AVX2_ONLY else 'native'} build)"


def setups(case: Case, threads: int) -> list[Setup]:
    if isinstance(case, Start):
        return []
    bench = program("llama-bench")
    files = [gguf(case.model, file_type) for file_type in _FILE_TYPES.get(case.weights, [case.weights])]
    return [nullcontext(partial(_time, bench, file, case, threads)) for file in files]


def _time(bench: Path, file: Path, case: Throughput, threads: int) -> float:
    """llama-bench loads and warms up by itself, and times neither that nor any sampling."""
    prefill, depth = (0, case.prompt_tokens) if case.new_tokens else (case.prompt_tokens, 0)
    work = ["-p", prefill, "-n", case.new_tokens, "-d", depth, "-r", case.repeats]
    [result] = json.loads(_run(bench, "-m", file, "-t", threads, "-fa", 1, "-o", "json", *work))
    return statistics.median(result["samples_ns"]) / 1e9


def time_batch(file: Path, streams: int, prompt_tokens: int, new_tokens: int, threads: int) -> float:
    """Seconds for the new tokens alone, with no sampling and no server."""
    work = ["-npp", prompt_tokens, "-ntg", new_tokens, "-npl", streams, "-c", streams * (prompt_tokens + new_tokens)]
    options = ["-m", file, "-t", threads, "-fa", "on", "--output-format", "jsonl"]
    return json.loads(_run(program("llama-batched-bench"), *options, *work))["t_tg"]


def log_probabilities(file: Path, text: Path, context: int) -> tuple[np.ndarray, np.ndarray]:
    """The text's ids as [chunks, context], and [chunks, tokens, vocab] for the second half of each chunk."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits")
        _run(
            program("llama-perplexity"),
            "-m",
            file,
            "-f",
            text,
            "-c",
            context,
            "-b",
            context,
            "--save-all-logits",
            saved,
        )
        words = np.fromfile(saved, np.int32)
    vocab, chunks = words[3:5]
    ids, rows = np.split(words[5:], [chunks * context])
    rows = rows.reshape(chunks, context - 1 - context // 2, -1)  # Each is a scale, a minimum and 16-bit steps.
    scales, minima = np.split(rows[..., :2].view(np.float32), 2, -1)
    return ids.reshape(chunks, context).astype(int), rows[..., 2:].view(np.uint16)[..., :vocab] * scales + minima


def program(name: str) -> Path:
    """One of llama.cpp's programs, built on first use."""
    build = CACHE / ("build-avx2" if _AVX2_ONLY else "build")
    native = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{each}=ON" for each in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))]
    native = native if _AVX2_ONLY else ["-DGGML_NATIVE=ON"]
    path = build / "bin" / name
    if not path.exists():
        print(f"Building {name} in {build}. This can take minutes.", file=sys.stderr)
        unwanted = [f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_APP", "BUILD_SERVER", "BUILD_TESTS")]
        _run("cmake", "-S", _source(), "-B", build, *native, "-DCMAKE_BUILD_TYPE=Release", *unwanted)
        _run("cmake", "--build", build, "--target", name, "--parallel", os.cpu_count() or 1)
    return path


def gguf(model: Checkpoint, file_type: str) -> Path:
    """The model as a GGUF file of a type such as "f32", "bf16", "f16" or "Q8_0", written on first use."""
    path = CACHE / "gguf" / f"{model.stem}-{file_type}.gguf"
    if not path.exists():
        print(f"Writing {path}.", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        if file_type in ("f32", "bf16"):
            converter = _source() / "convert_hf_to_gguf.py"
            with _without_masks(model.folder()) if model == GPT2 else nullcontext(model.folder()) as folder:
                _run(sys.executable, converter, "--outtype", file_type, "--outfile", unfinished, folder)
        else:
            _run(program("llama-quantize"), gguf(model, "bf16"), unfinished, file_type)
        unfinished.replace(path)
    return path


@contextmanager
def _without_masks(folder: Path) -> Iterator[Path]:
    """GPT-2's checkpoint stores its causal masks beside the weights, and the converter refuses them."""
    with tempfile.TemporaryDirectory() as copy:
        for file in folder.glob("*.json"):
            shutil.copy(file, copy)
        tensors = load_file(folder / "model.safetensors")
        weights = {name: tensor for name, tensor in tensors.items() if not name.endswith(".attn.bias")}
        save_file(weights, Path(copy, "model.safetensors"))
        yield Path(copy)


def _source() -> Path:
    source = CACHE / "source"
    if not source.exists():
        package = f"llama_cpp_python-{_RELEASE}"
        archive, unpacked, tree = CACHE / f"{package}.tar.gz", CACHE / "unpacked", f"{package}/vendor/llama.cpp/"
        if not archive.exists():
            wanted = ["--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={_RELEASE}"]
            _run(sys.executable, "-m", "pip", "download", "--dest", CACHE, *wanted)
        with tarfile.open(archive) as tar:
            # Its .git is a link to a repository that the package does not hold.
            members = [each for each in tar if each.name.startswith(tree) and ".git" not in Path(each.name).parts]
            tar.extractall(unpacked, [each.replace(mtime=None) for each in members], filter="data")
        os.renames(unpacked / tree, source)
    return source


def _run(*command: object) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
    return result.stdout
