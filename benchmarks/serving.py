"""Times the server through the `openai` client: many streams, its overhead, speculation and the prefix cache."""

import argparse
import asyncio
import itertools
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import openai

import castiron
from benchmarks import llama_cpp
from benchmarks.alternation import Timer, alternate
from benchmarks.checkpoints import RANDOM_1B, SMOL_135M, SMOL_360M
from benchmarks.table import figure, print_cells, print_conditions, print_titles, speed_ratio

PROSE = Path(__file__).with_name("prose.txt").read_text()
_SLIPS = {"built": "biult", "which": "wich", "their": "thier", "water": "watter", "would": "woud", "stones": "stoens"}
_DRAFT = re.sub("|".join(_SLIPS), lambda found: _SLIPS[found[0]], "\n\n".join(PROSE.split("\n\n")[:2]))
_CODE = Path(__file__).with_name("arguments.py").read_text()
REQUESTS = {
    "Copy-editing": f"Correct the spelling in this text, and change nothing else.\n\n{_DRAFT}",
    "Editing code": f"Rewrite this file with `options` renamed to `chosen`.\n\n```python\n{_CODE}```",
    "Summary": f"Summarise this text.\n\n{PROSE}",
    "Open-ended prose": "Write a story about a lighthouse keeper who finds something strange on the shore.",
}
PROMPT_TOKENS, NEW_TOKENS = 16, 128
_serials = itertools.count()  # So that no prompt meets an earlier one in the prefix cache.


@contextmanager
def server(*arguments: object) -> Iterator[str]:
    command = [sys.executable, "-m", "castiron", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            if not (found := re.search(r"http://\S+", line := process.stderr.readline())):
                raise RuntimeError(f"The server did not start:\n{line}{process.stderr.read()}")
            yield found[0]
        finally:
            process.terminate()


def _ids() -> list[int]:
    return [100 + next(_serials) % 40000 for _ in range(PROMPT_TOKENS)]


def _time_streams(url: str, streams: int) -> float:
    """From the last stream's first token to the end, scaled to the whole. Includes the client, on the same cores."""
    arrivals: list[list[float]] = [[] for _ in range(streams)]

    async def follow(client: openai.AsyncOpenAI, times: list[float]) -> None:
        extra = {"ignore_eos": True, "speculate": False}
        settings: dict[str, Any] = dict(max_tokens=NEW_TOKENS + 1, temperature=0, stream=True, extra_body=extra)
        async for _ in await client.completions.create(model="", prompt=_ids(), **settings):
            times.append(time.perf_counter())

    async def follow_all() -> None:
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            await asyncio.gather(*(follow(client, times) for times in arrivals))

    asyncio.run(follow_all())
    start, times = max(each[0] for each in arrivals), [each for stream in arrivals for each in stream]
    return (max(times) - start) * (len(times) - streams) / sum(each > start for each in times)


def _time_batch(model: castiron.Model, streams: int) -> float:
    seconds = [
        _timed(model.generate_batch, [_ids() for _ in range(streams)], count, 0, ignore_eos=True, speculate=False)
        for count in (1, 1 + NEW_TOKENS)
    ]
    return seconds[1] - seconds[0]


def _timed(work: Any, *arguments: Any, **settings: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **settings)
    return time.perf_counter() - start


def _chat(client: openai.OpenAI, text: str, system: str | None, count: int, **extra: Any) -> None:
    messages: Any = [
        {"role": "system", "content": system or "You are a careful assistant."},
        {"role": "user", "content": text},
    ]
    for _ in client.chat.completions.create(
        model="", messages=messages, max_tokens=count, stream=True, extra_body={"temperature": 0} | extra
    ):
        pass


def _compare(name: str, timers: list[Timer], rounds: int, tokens: int | None = None) -> None:
    """The first timer beside each of the others."""
    own, *others = alternate({str(i): [nullcontext(each)] for i, each in enumerate(timers)}, rounds).values()
    cells = [cell for other in others for cell in (figure(other, tokens), speed_ratio(own, other))]
    print_cells([name, figure(own, tokens), *cells])


def streams(options: argparse.Namespace) -> None:
    on_cpu = options.device == "cpu"
    source, weights = (SMOL_360M.folder(), "q8_0") if on_cpu else (RANDOM_1B.folder(), "bf16")
    counts, context = [1, 4, 16, 32] if on_cpu else [1, 16, 128], 256
    sizes = dict(device=options.device, weights=weights, threads=options.threads, context=context)
    sizes |= dict(max_batch=counts[-1], cache_tokens=counts[-1] * context)
    model = castiron.load(source, **sizes)
    print_titles(["HTTP", "Python", "ratio", *["llama.cpp", "ratio"] * on_cpu], "Streams")
    with server(source, *(f"--{name.replace('_', '-')}={value}" for name, value in sizes.items())) as url:
        for count in counts:
            timers = [partial(_time_streams, url, count), partial(_time_batch, model, count)]
            if on_cpu:
                file = llama_cpp.gguf(SMOL_360M, "Q8_0")
                timers.append(partial(llama_cpp.time_batch, file, count, PROMPT_TOKENS, NEW_TOKENS, options.threads))
            _compare(str(count), timers, options.rounds if count < 32 else 1, count * NEW_TOKENS)


def speculation(options: argparse.Namespace) -> None:
    common = SMOL_360M.hub_id, "--device=cpu", "--weights=q8_0", f"--threads={options.threads}", "--no-prefix-cache"
    print_titles(["speculating", "plain", "ratio"], "Whole request")
    for label, draft in [("", []), (", with a 135M draft", [f"--draft={SMOL_135M.hub_id}"])]:
        with server(*common, *draft) as url, openai.OpenAI(base_url=url, api_key="none") as client:
            cases = [(name, text, {}) for name, text in REQUESTS.items() if not draft or "prose" in name]
            cases.append(("Sampled prose", REQUESTS["Open-ended prose"], dict(temperature=0.8, seed=1)))
            for name, text, settings in cases:
                ask = partial(_timed, _chat, client, text, None, 320, **settings)
                _compare(name + label, [partial(ask, speculate=each) for each in (True, False)], options.rounds)


def prefix(options: argparse.Namespace) -> None:
    tokenizer = castiron.load_tokenizer(SMOL_360M.hub_id)
    system = tokenizer.decode(tokenizer.encode(PROSE * 3)[:2000])
    print_titles(["repeated", "new", "ratio"], "To the first token")
    arguments = SMOL_360M.hub_id, "--device=cpu", "--weights=q8_0", f"--threads={options.threads}"
    with server(*arguments) as url, openai.OpenAI(base_url=url, api_key="none") as client:

        def ask(repeated: bool) -> float:
            serial = next(_serials)
            question = f"{serial}. What did the engineer notice about the waves?"
            return _timed(_chat, client, question, f"{0 if repeated else serial}. {system}", 1)

        _compare("System prompt of 2,000 tokens", [partial(ask, True), partial(ask, False)], options.rounds)


def main() -> None:
    parts = {each.__name__: each for each in (streams, speculation, prefix)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda times only the streams")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # OpenAI is retiring its own text completions.
    print_conditions({"openai": openai.__version__}, options.threads, options.rounds)
    for name in options.only if options.device == "cpu" else ["streams"]:
        parts[name](options)
        print()


if __name__ == "__main__":
    main()
