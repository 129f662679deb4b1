"""Times generation and training on a GPU beside PyTorch, and prints Markdown tables.

A table's peers compile side by side, each in its own process, which takes up to 75 GiB of the GPU's memory. With
less, choose cases with --only. The first run writes 20 GB of model files to the user cache folder castiron-peers.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

from benchmarks import arguments, training_sides
from benchmarks.alternation import Worker, alternate, isolated, time_first_byte
from benchmarks.checkpoints import SHAPE_1B, SHAPE_8B, SHAPE_135M, SHAPE_GPT2, Checkpoint
from benchmarks.gpu import sides
from benchmarks.gpu.sides import Generation
from benchmarks.table import figure, print_cells, print_titles, speed_ratio
from benchmarks.training_sides import Step

PEERS = {"eager": None, "compiled": "default", "graphed": "reduce-overhead"}  # With their modes of compilation.


class Case(NamedTuple):
    name: str
    work: Generation | Step | Checkpoint  # A model alone stands for the time from starting Python to its first token.
    peers: tuple[str, ...] = ("graphed",)
    weights: str = "bf16"  # Ours. The peer's are bf16.


_step = partial(Step, device="cuda", in_a_row=10)

CASES = [
    Case("1B decode", Generation(SHAPE_1B, 16, 128)),
    Case("135M decode", Generation(SHAPE_135M, 16, 128)),
    Case("1B prefill of 2,048", Generation(SHAPE_1B, 2048)),
    Case("1B decode, batch of 8", Generation(SHAPE_1B, 16, 128, batch=8)),
    Case("1B decode, batch of 64", Generation(SHAPE_1B, 16, 128, batch=64)),
    Case("1B decode after 8,000", Generation(SHAPE_1B, 8000, 128)),
    Case("1B prefill of 8,000", Generation(SHAPE_1B, 8000)),
    Case("1B prefill of 100", Generation(SHAPE_1B, 100)),
    Case("1B decode, q8_0", Generation(SHAPE_1B, 16, 128), weights="q8_0"),
    Case("1B decode, batch of 8, q8_0", Generation(SHAPE_1B, 16, 128, batch=8), weights="q8_0"),
    Case("1B prefill of 2,048, q8_0", Generation(SHAPE_1B, 2048), weights="q8_0"),
    Case("8B decode", Generation(SHAPE_8B, 16, 64)),
    Case("GPT-2 training, dropout 0.1, 16 x 1,024", _step(SHAPE_GPT2, (1024,) * 16), ("compiled",)),
    Case("1B LoRA 16 training, 4 x 512", _step(SHAPE_1B, (512,) * 4, 16), tuple(PEERS)),
    Case("1B LoRA 16 training, 8 x 1,024", _step(SHAPE_1B, (1024,) * 8, 16), ("compiled",)),
    Case("1B start", SHAPE_1B),
]

_FIRST_TOKEN = (
    "import sys, castiron; print(castiron.load(sys.argv[1], 'cuda').generate(list(range(20)), 1), flush=True)"
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.speed", description=__doc__)
    options = arguments.parse(parser, CASES, PEERS)
    print(*(f"{name} {metadata.version(name)};" for name in ("triton", "torch", "transformers", "peft")), end=" ")
    print(f"rounds: {options.rounds}. Median tokens/s. A ratio is to the best peer, round by round.")
    for kind in (Generation, Step):
        if cases := [case for case in options.cases if isinstance(case.work, kind)]:
            print()
            print_titles(
                ["Castiron", *options.peers, "speed ratio", *["GiB", "peer's GiB", "memory ratio"] * (kind is Step)]
            )
            _compare(cases, options)
    for case in options.cases:
        if isinstance(case.work, Checkpoint):
            _time_start(case.work)


def _setups(case: Case, options: argparse.Namespace) -> dict[str, tuple[Any, ...]]:
    """For each side, the function that makes its timer, and its arguments."""
    work, peers = case.work, [peer for peer in case.peers if peer in options.peers]
    folder = work.model.folder()
    if isinstance(work, Generation):
        return {"ours": (sides.load_ours, folder, work, case.weights)} | dict.fromkeys(
            peers, (sides.load_pytorch, folder, work)
        )
    theirs = {peer: (training_sides.load_pytorch, folder, work, options.threads, PEERS[peer]) for peer in peers}
    return {"ours": (training_sides.load_ours, folder, work, options.threads, False), **theirs}


def _compare(cases: Sequence[Case], options: argparse.Namespace) -> None:
    setups = [_setups(case, options) for case in cases]
    repeats = 1 if isinstance(cases[0].work, Step) else 3
    ours = [each.pop("ours") for each in setups]
    with ExitStack() as stack:
        distinct = dict.fromkeys(setup for each in setups for setup in each.values())
        peers = {setup: stack.enter_context(isolated(*setup, repeats=repeats, wait=False)) for setup in distinct}
        for worker in peers.values():
            worker.wait()
        for case, own, theirs in zip(cases, ours, setups, strict=True):
            with isolated(*own, repeats=repeats) as worker:
                _print_row(case, {"ours": worker} | {side: peers[setup] for side, setup in theirs.items()}, options)


def _print_row(case: Case, workers: Mapping[str, Worker], options: argparse.Namespace) -> None:
    seconds = alternate({side: [nullcontext(worker)] for side, worker in workers.items()}, options.rounds)
    cells = [figure(seconds[side], case.work.tokens) if side in seconds else "-" for side in ("ours", *options.peers)]
    if peers := [side for side in workers if side != "ours"]:
        cells.append(speed_ratio(seconds["ours"], min(map(seconds.get, peers), key=statistics.median)))
        if isinstance(case.work, Step):  # A graph's private pool does not show in PyTorch's count.
            ours, theirs = (
                workers["ours"].device_bytes(),
                min(workers[peer].device_bytes() for peer in peers if peer != "graphed"),
            )
            cells += [f"{ours / 2**30:.2f}", f"{theirs / 2**30:.2f}", f"{ours / theirs:.2f}"]
    print_cells([case.name, *cells])


def _time_start(model: Checkpoint) -> None:
    command = [sys.executable, "-c", _FIRST_TOKEN, str(model.folder())]
    with tempfile.TemporaryDirectory() as cache:
        empty, *full = (time_first_byte(command, os.environ | {"CASTIRON_CACHE": cache}) for _ in range(4))
    print(f"\n{model.name}, from starting Python to the first token: {statistics.median(full):.2f} s,", end=" ")
    print(f"or {empty:.1f} s with an empty kernel cache.")


if __name__ == "__main__":
    main()
