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

NAME = "Castiron"


def version() -> str:
    return metadata.version("castiron")


def setups(case: Case, threads: int) -> list[Setup]:
    folder = case.model.folder()
    if isinstance(case, Start):
        compileall.compile_dir(castiron.__path__[0], quiet=1)  # As pip does, unless the install is editable.
        return [nullcontext(partial(_time_start, case, threads))]
    return [isolated(_load, folder, case, threads, repeats=case.repeats)]


def _load(folder: Path, case: Throughput, threads: int) -> Timer:
    model = castiron.load(folder, device="cpu", weights=case.weights, threads=threads, prefix_cache=False)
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


def _time_start(case: Start, threads: int) -> float:
    program = Path(sysconfig.get_path("scripts"), "castiron")
    command = [str(program), "run", str(case.model.hub_id), case.question, "--max-tokens", "1"]
    command += ["--temperature", "0", "--device", "cpu", "--threads", str(threads)]
    with tempfile.TemporaryDirectory() as empty:
        return time_first_byte(command, None if case.kernels_cached else {**os.environ, "CASTIRON_CACHE": empty})
