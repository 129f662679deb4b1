"""Times the fused operations beside PyTorch's, in bf16 and through their public calls, and prints Markdown tables."""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from importlib import metadata

import torch

from benchmarks import arguments
from benchmarks.alternation import Timer, alternate
from benchmarks.ops_cases import OPERAND_KINDS, OURS, PEERS, TINY, Case, Side, sections
from benchmarks.table import print_cells, print_conditions, print_titles, speed_ratio

_TURN_SECONDS = {"cpu": 0.1, "cuda": 0.01}
_SPIN_SECONDS = 0.01  # Time for the idle threads of the side before to go to sleep.


def main() -> None:
    first = argparse.ArgumentParser(add_help=False)  # The cases depend on the device.
    first.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
    device = first.parse_known_args()[0].device
    tables = sections(device)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__, parents=[first])
    parser.add_argument(
        "--autograd-thread",
        action="store_true",
        help="hand each backward pass to PyTorch's thread for the GPU, which a model pays for once in all its layers",
    )
    options = arguments.parse(parser, [*(case for table in tables for case in table.cases), *TINY], PEERS)

    if device == "cuda":
        _fill_kernel_cache(options.cases)
        print(torch.cuda.get_device_name(), end="; ")
    torch.set_num_threads(options.threads)
    torch.autograd.set_multithreading_enabled(options.autograd_thread)
    print_conditions({"castiron": _our_version(), "torch": torch.__version__}, options.threads, options.rounds)
    print(
        "Median milliseconds. A ratio is the median over the rounds of our speed divided by the peer's: above 1,"
        f" {OURS} is faster."
    )
    for title, offered, listed in tables:
        peers = [peer for peer in offered if peer in options.peers]
        if cases := [case for case in listed if case in options.cases]:
            print()
            print_titles([OURS, *(column for peer in peers for column in (PEERS[peer], "ratio"))], title)
        for case in cases:
            _print_row(case, _measure(case, [OURS], peers, device, options.rounds), peers)
    if cases := [case for case in TINY if case in options.cases]:
        print()
        print_titles(OPERAND_KINDS, "Microseconds for a call")
    for case in cases:
        seconds = _measure(case, OPERAND_KINDS, [], device, options.rounds)
        print_cells([case.name, *(f"{statistics.median(seconds[kind]) * 1e6:.1f}" for kind in OPERAND_KINDS)])


def _our_version() -> str:
    try:
        return metadata.version("castiron")
    except metadata.PackageNotFoundError:
        return "from source"


def _fill_kernel_cache(cases: Sequence[Case]) -> None:
    """Compiling takes longer than timing, so several processes do it first. They must fork before CUDA starts."""

    def call_ours(share: Sequence[Case]) -> None:
        torch.set_num_threads(1)
        for case in share:
            for name, side in case.sides("cuda").items():
                if name not in PEERS:
                    side.call()

    count = min(len(cases), len(os.sched_getaffinity(0)), 12)
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=call_ours, args=(cases[index::count],)) for index in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def _measure(case: Case, ours: Sequence[str], peers: Sequence[str], device: str, rounds: int) -> dict[str, list[float]]:
    sides = case.sides(device)
    timers = {name: _timer(sides[name], device) for name in ours}
    for peer in filter(sides.__contains__, peers):
        try:
            timers[peer] = _timer(sides[peer], device)
        except RuntimeError as error:  # Not every back end takes every shape.
            print(f"{PEERS[peer]} cannot run {case.name}: {error}", file=sys.stderr)
    return alternate({name: [nullcontext(timer)] for name, timer in timers.items()}, rounds)


def _timer(side: Side, device: str) -> Timer:
    """Gives the mean of as many calls as fill a turn."""

    def mean_seconds(calls: int) -> float:
        with side.setting():
            return (_on_cpu if device == "cpu" else _on_gpu)(side, calls) / calls

    mean_seconds(1)  # Compiles.
    calls = max(1, round(_TURN_SECONDS[device] / mean_seconds(2)))
    return lambda: mean_seconds(calls)


def _on_cpu(side: Side, calls: int) -> float:
    time.sleep(_SPIN_SECONDS)
    start = time.perf_counter()
    for _ in range(calls):
        side.call()
    return time.perf_counter() - start


def _on_gpu(side: Side, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    side.call()  # So that the GPU is not idle while the host prepares the first call that counts.
    start.record()
    for _ in range(calls):
        side.call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _print_row(case: Case, seconds: Mapping[str, Sequence[float]], peers: Sequence[str]) -> None:
    cells = [case.name, _milliseconds(seconds[OURS])]
    for peer in peers:
        theirs = seconds.get(peer)
        cells += [_milliseconds(theirs), speed_ratio(seconds[OURS], theirs)] if theirs else ["-", "-"]
    print_cells(cells)


def _milliseconds(seconds: Sequence[float]) -> str:
    median = statistics.median(seconds) * 1e3
    return f"{median:,.1f}" if median >= 10 else f"{median:.3f}"


if __name__ == "__main__":
    main()
