"""Times a whole AdamW step of Castiron beside PyTorch, eager and compiled, and prints a Markdown table.

A case's sides are all in memory at once, which can take 20 GiB. With less, run one of --peers at a time. Peak memory
is read from /proc, so this needs Linux.
"""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from importlib import metadata
from itertools import groupby
from typing import NamedTuple

from benchmarks import arguments
from benchmarks.alternation import alternate, isolated
from benchmarks.checkpoints import GPT2, SMOL_135M
from benchmarks.table import figure, print_cells, print_conditions, print_titles, speed_ratio
from benchmarks.training_sides import Step, load_ours, load_pytorch

PEERS = ("eager", "compiled")


class Case(NamedTuple):
    name: str
    step: Step
    recompute: bool = False  # On our side only.
    compile_peer: bool = False  # Without --compile-all.


class Result(NamedTuple):
    seconds: list[float]
    peak_bytes: int


_BATCH = (512,) * 4
_SHORT = (*range(8, 22), *range(23, 65), 18)  # Each length once, but for one cut to make 2,048 tokens.

CASES = [
    Case("SmolLM2-135M full, 4 x 512", Step(SMOL_135M, _BATCH), compile_peer=True),
    Case("SmolLM2-135M full, 4 x 512, recomputed", Step(SMOL_135M, _BATCH), recompute=True, compile_peer=True),
    Case("GPT-2 full, dropout 0.1, 4 x 512", Step(GPT2, _BATCH), compile_peer=True),
    Case("SmolLM2-135M LoRA 16, 4 x 512", Step(SMOL_135M, _BATCH, lora_rank=16), compile_peer=True),
    Case("SmolLM2-135M full, 1 x 128", Step(SMOL_135M, (128,), repeats=3)),
    Case("SmolLM2-135M full, 2,048 in short samples", Step(SMOL_135M, _SHORT)),
    Case("SmolLM2-135M full, 1 x 4,096", Step(SMOL_135M, (4096,))),
    Case("SmolLM2-135M full, f32, 4 x 512", Step(SMOL_135M, _BATCH, precision="f32")),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--compile-all", action="store_true", help="compile the peer in every case: minutes for each")
    options = arguments.parse(parser, CASES, PEERS)
    libraries = ["castiron", *(("torch", "transformers", "peft") if options.peers else ())]
    try:
        print_conditions({name: metadata.version(name) for name in libraries}, options.threads, options.rounds)
    except metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed. Install Castiron's test extra, or give a bare --peers.")
    print(
        "Median tokens/s, then peak resident memory with loading and compilation. The speed ratio is the median over"
        " the rounds of our speed divided by that of PyTorch's faster setup: above 1, Castiron is faster. The memory"
        " ratio is to its smaller setup: below 1, Castiron is smaller.\n"
    )
    sides = ["Castiron", *(f"PyTorch {peer}" for peer in PEERS)]
    print_titles([*sides, "speed ratio", *(f"{side}, GiB" for side in sides), "memory ratio"])

    # Cases that differ only on our side share their peers' turns.
    for step, group in groupby(options.cases, key=lambda case: case.step):
        cases = list(group)
        compiling = options.compile_all or any(case.compile_peer for case in cases)
        peers = [peer for peer in PEERS if peer in options.peers and (compiling or peer != "compiled")]
        results = _measure(step, cases, peers, options.threads, options.rounds)
        for case in cases:
            _print_row(case, results[case.name], {peer: results[peer] for peer in peers})


def _measure(step: Step, cases: Sequence[Case], peers: Sequence[str], threads: int, rounds: int) -> dict[str, Result]:
    folder = step.model.folder()
    sides = {case.name: (load_ours, case.recompute) for case in cases}
    sides |= {peer: (load_pytorch, "default" if peer == "compiled" else None) for peer in peers}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(isolated(load, folder, step, threads, variant, repeats=step.repeats))
            for name, (load, variant) in sides.items()
        }
        seconds = alternate({name: [nullcontext(worker)] for name, worker in workers.items()}, rounds)
        return {name: Result(seconds[name], worker.peak_bytes()) for name, worker in workers.items()}


def _print_row(case: Case, ours: Result, peers: Mapping[str, Result]) -> None:
    sides = [ours, *map(peers.get, PEERS)]
    speeds = [figure(side.seconds, case.step.tokens) if side else "-" for side in sides]
    peaks = [f"{side.peak_bytes / 2**30:.2f}" if side else "-" for side in sides]
    speed = memory = "-"
    if peers:
        speed = speed_ratio(ours.seconds, min((peer.seconds for peer in peers.values()), key=statistics.median))
        memory = f"{ours.peak_bytes / min(peer.peak_bytes for peer in peers.values()):.2f}"
    print_cells([case.name, *speeds, speed, *peaks, memory])


if __name__ == "__main__":
    main()
