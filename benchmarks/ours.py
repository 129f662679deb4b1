"""Castiron, through its public API and its command."""

import compileall
import os
import sysconfig
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from importlib import metadata
from pathlib import Path

import castiron
from benchmarks.alternation import Setup, Timer, isolated, time_first_byte
from benchmarks.cases import Case, Start, Throughput
from benchmarks.llama_cpp import gguf

NAME = "Castiron"


def version() -> str:
    return metadata.version("castiron")


def setups(case: Case, threads: int) -> list[Setup]:
    if isinstance(case, Start):
        case.model.folder()
        compileall.compile_dir(castiron.__path__[0], quiet=1)  # As pip does, unless the install is editable.
        return [
            nullcontext(
                partial(
                    _time_start,
                    gguf(case.model, case.file_type) if case.file_type else case.model.hub_id,
                    case,
                    threads,
                )
            )
        ]
    source = gguf(case.model, case.weights) if case.weights.isupper() else case.model.folder()
    return [isolated(_load, source, case, threads, repeats=case.repeats)]


def _load(source: Path, case: Throughput, threads: int) -> Timer:
    model = castiron.load(
        source, device="cpu", weights=None if source.is_file() else case.weights, threads=threads, prefix_cache=False
    )
    prompts = case.prompts()

    def timer() -> float:
        prompt, first_token = next(prompts), list[float]()

        def note(done: int, total: int) -> None:
            if done == total:  # The step that ends the prompt also draws the first token.
                first_token.append(time.perf_counter())

        start = time.perf_counter()
        for _ in model.stream(
            prompt, case.new_tokens + 1, temperature=0, ignore_eos=True, speculate=False, on_progress=note
        ):
            pass
        return time.perf_counter() - (first_token[0] if case.new_tokens else start)

    return timer


def _time_start(source: object, case: Start, threads: int) -> float:
    program = Path(sysconfig.get_path("scripts"), "castiron")
    command = [str(program), "run", str(source), case.question, "--max-tokens", "1"]
    command += ["--temperature", "0", "--device", "cpu", "--threads", str(threads)]
    with tempfile.TemporaryDirectory() as empty:
        return time_first_byte(command, None if case.kernels_cached else {**os.environ, "CASTIRON_CACHE": empty})
