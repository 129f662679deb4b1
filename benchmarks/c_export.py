"""Times a C program over an export beside the Python API. It needs a C compiler."""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from timeit import timeit
from typing import Any

import castiron
from benchmarks import ours
from benchmarks.alternation import Timer, alternate, isolated
from benchmarks.cases import Throughput
from benchmarks.checkpoints import GPT2, SMOL_135M, SMOL_360M
from benchmarks.table import Table

GENERATION = [
    Throughput(model, weights, **work)
    for model, weights in [(SMOL_360M, "q8_0"), (SMOL_135M, "q4_0"), (GPT2, "f32")]
    for work in (dict(prompt_tokens=512), dict(new_tokens=64))
]
SAMPLE_TOKENS = 512


@contextmanager
def in_c(source: Path, threads: int, prompt: int, new: int, **options: Any) -> Iterator[Timer]:
    with tempfile.TemporaryDirectory() as folder:
        castiron.export_c(source, folder, **options)
        sources = [Path(__file__).with_name("c_timer.c"), "model.o", *["-DTRAIN"] * ("train" in options)]
        subprocess.run(["cc", "-O2", "-I.", *sources, "-lm", "-lpthread"], cwd=folder, check=True)
        command = ["./a.out", "weights.bin", *map(str, (threads, max(prompt, 1), new))]
        with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder) as process:
            yield lambda: process.stdin.write(b".") and float(process.stdout.readline())


def _train(source: Path, threads: int) -> Timer:
    trainer = castiron.Trainer(source, optimizer="sgd", device="cpu", threads=threads)
    return lambda: timeit(lambda: trainer.step([range(SAMPLE_TOKENS)]), number=1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.c_export", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    table, threads = Table({"C": ours.version(), "Python": ours.version()}), options.threads
    table.print_header(threads, options.rounds)
    for case in GENERATION:
        exported = in_c(case.model.folder(), threads, case.prompt_tokens, case.new_tokens, weights=case.weights)
        seconds = alternate({"C": [exported], "Python": ours.setups(case, threads)}, options.rounds)
        table.print_row(case.name, seconds, case.tokens)
    source = SMOL_135M.folder()
    sides = {"C": [in_c(source, threads, SAMPLE_TOKENS, 0, train=True)], "Python": [isolated(_train, source, threads)]}
    table.print_row(f"{SMOL_135M.name} SGD step of {SAMPLE_TOKENS}", alternate(sides, options.rounds), SAMPLE_TOKENS)


if __name__ == "__main__":
    main()
