"""Times Castiron's generation beside llama.cpp, OpenVINO GenAI and transformers, and prints a Markdown table.

The first run builds llama.cpp and writes about 12 GB of model files to the user cache folder castiron-peers.
"""

import argparse
from importlib.metadata import PackageNotFoundError

from benchmarks import arguments, llama_cpp, openvino_peer, ours, transformers_peer
from benchmarks.alternation import alternate
from benchmarks.cases import Case, Side, Start, Throughput
from benchmarks.checkpoints import GPT2, RANDOM_1B, RANDOM_QWEN3, SMOL_135M, SMOL_360M, Checkpoint
from benchmarks.table import Table

PEERS: dict[str, Side] = {"llama.cpp": llama_cpp, "openvino": openvino_peer, "transformers": transformers_peer}


def _prefill_and_decode(model: Checkpoint, weights: str) -> list[Case]:
    return [Throughput(model, weights, prompt_tokens=512), Throughput(model, weights, new_tokens=64)]


CASES: list[Case] = [
    *_prefill_and_decode(SMOL_360M, "q8_0"),
    *_prefill_and_decode(SMOL_360M, "Q4_0"),
    *_prefill_and_decode(SMOL_360M, "Q4_K_M"),
    *_prefill_and_decode(SMOL_360M, "bf16"),
    Throughput(SMOL_135M, "q8_0", prompt_tokens=4096, new_tokens=64),
    Start(SMOL_135M, kernels_cached=True),
    Start(SMOL_135M, kernels_cached=True, file_type="bf16"),
    Start(SMOL_135M, kernels_cached=False),
    Throughput(SMOL_360M, "q8_0", prompt_tokens=7, repeats=15),
    Throughput(SMOL_360M, "q8_0", prompt_tokens=3000),
    *_prefill_and_decode(GPT2, "f32"),
    *_prefill_and_decode(RANDOM_1B, "q8_0"),
    *_prefill_and_decode(RANDOM_1B, "bf16"),
    *_prefill_and_decode(RANDOM_QWEN3, "Q4_K_M"),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    options = arguments.parse(parser, CASES, PEERS)
    sides: list[Side] = [ours, *(side for name, side in PEERS.items() if name in options.peers)]
    try:
        table = Table({side.NAME: side.version() for side in sides})
    except PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed. See benchmarks/requirements.txt, or leave it out with --peers.")
    # Whatever must be built or converted is, before any timing.
    setups = [{side.NAME: side.setups(case, options.threads) for side in sides} for case in options.cases]
    table.print_header(options.threads, options.rounds)
    for case, rivals in zip(options.cases, setups, strict=True):
        table.print_row(case.name, alternate(rivals, options.rounds), case.tokens)


if __name__ == "__main__":
    main()
