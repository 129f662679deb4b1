"""`castiron run`"""

import contextlib
import select
import sys
import time
from collections.abc import Iterator
from typing import Any

from click import argument, command, option

from castiron.cli.options import cache_options, draft_option, model_options, take
from castiron.cli.progress import progress_bar
from castiron.errors import CastironError
from castiron.generate.completion import Completion
from castiron.generate.model import Model
from castiron.generate.prompts import Prompt, Prompter
from castiron.runtime.blueprint import Blueprint, LoadOptions

_PASTE_SECONDS = 0.02  # Lines that follow sooner than this were pasted, and belong to the same turn.


@command()
@model_options
@argument("prompt", required=False)
@option("--raw", is_flag=True, help="Continue the text as it is, with no chat template.")
@option("--system", help="A system message for the chat template.")
@option("--max-tokens", type=int, help="Default: until an end token or a full context.")
@option("--temperature", type=float, help="0 is greedy. Default: the model's own setting.")
@option("--top-k", type=int, help="Draw from this many of the likeliest tokens.")
@option("--top-p", type=float, help="Draw from the likeliest tokens that have this mass.")
@option("--min-p", type=float, help="Drop tokens below this share of the likeliest.")
@option("--repetition-penalty", type=float, help="Above 1, discourages tokens that were seen.")
@option("--presence-penalty", type=float, help="Taken from the logits of tokens that were generated.")
@option("--frequency-penalty", type=float, help="The same, for each time that they were.")
@option("--seed", type=int, help="Default: a fresh one.")
@option("--stop", multiple=True, help="End at this text. May be repeated.")
@option("--ignore-eos", is_flag=True, help="Go on past end tokens.")
@option("--speculate/--no-speculate", help="Guess tokens ahead. Default: on the CPU, or with --draft.")
@draft_option
@cache_options
def run(source: str, prompt: str | None = None, raw: bool = False, system: str | None = None, **settings: Any) -> None:
    """Stream an answer to PROMPT, or chat.

    MODEL is a Hugging Face id or a folder. A PROMPT of - is read from standard input. Text goes to stdout;
    progress and speed go to stderr.
    """
    blueprint = Blueprint.read(source, LoadOptions(**take(LoadOptions, settings)))
    prompter = Prompter(blueprint)
    chatting = prompter.text.has_chat_template and not raw
    if system is not None and not chatting:
        raise CastironError("--system needs a chat template, and this run has none. Put the text in the prompt.")
    history = [] if system is None else [{"role": "system", "content": system}]

    def with_history(text: str) -> Prompt:
        return [*history, {"role": "user", "content": text}] if chatting else text

    # Whatever can be refused is refused before the weights load.
    first = prompter.reader(
        [0] if prompt is None else with_history(sys.stdin.read() if prompt == "-" else prompt), **settings
    )
    model = Model(blueprint, prompter)
    if prompt is not None:
        _answer(model, first.request.tokens, settings)
        return

    for line in _lines():
        if line.strip() == "/clear":
            del history[system is not None :]
            continue
        try:
            reply = _answer(model, with_history(line), settings)
            history += [{"role": "user", "content": line}, {"role": "assistant", "content": reply.text}]
        except KeyboardInterrupt:
            print()
        except CastironError as error:
            if not sys.stdin.isatty():
                raise
            print(f"Error: {error} To forget the chat so far, type /clear.", file=sys.stderr)


def _lines() -> Iterator[str]:
    """The user's turns, until the input ends."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Gives `input` its line editing.
        print("Ctrl-D leaves, Ctrl-C stops an answer, and /clear forgets the chat.", file=sys.stderr)
    while True:
        try:
            text = input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "")
            while sys.stdin.isatty() and select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
                text += "\n" + input()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print()
        else:
            if text.strip():
                yield text


def _answer(model: Model, prompt: Prompt, settings: dict[str, Any]) -> Completion:
    marks = [time.perf_counter()]
    with progress_bar("Reading the prompt") as bar:

        def progress(done: int, total: int) -> None:
            marks.append(time.perf_counter())
            bar(done, total)

        pieces = model.stream(prompt, on_progress=progress, **settings)
        try:
            while True:
                print(next(pieces), end="", flush=True)
        except StopIteration as end:
            completion: Completion = end.value
        finally:
            pieces.close()
    print(flush=True)

    count = len(completion.tokens)
    notes = [f"{completion.prompt_tokens:,} prompt tokens in {marks[-1] - marks[0]:.2f} s", f"{count:,} new"]
    if count > 1:
        notes[-1] += f" at {(count - 1) / (time.perf_counter() - marks[-1]):,.1f} tokens/s"
    if completion.finish_reason == "length" and completion.prompt_tokens + count == model.context:
        notes.append("the context is full")
    print(f"[{'; '.join(notes)}; {model.device}]", file=sys.stderr)
    return completion
