"""`castiron train`"""

import contextlib
import io
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from click import argument, command, option

from castiron.cli.options import model_options, step_options, too_long_option
from castiron.cli.progress import progress_bar
from castiron.errors import CastironError, require_number

if TYPE_CHECKING:
    from castiron.data import Dataset
    from castiron.train.run import Run

_LINES = 20  # Of progress over a run, where there is no terminal for a bar.
_TIME_CONSTANT_SECONDS = 300  # Of the estimate of the time left.


@command()
@model_options
@argument("data")
@option("--out", required=True, metavar="DIR", help="Gets the model or adapter, checkpoints, metrics and a plot.")
@option("--epochs", type=float, help="Passes over the data. Default: 3.")
@option("--steps", type=int, help="The number of updates, instead of --epochs.")
@option("--lr", type=float, help="The peak learning rate. Default: 1e-4, or 5e-4 for LoRA.")
@option("--warmup", type=int, metavar="STEPS", help="Default: 5% of the run.")
@option("--decay/--no-decay", help="Default: after the warm-up, the rate falls to a tenth.")
@option("--weight-decay", type=float, help="Of matrices. Default: 0.")
@option("--clip", type=float, help="The limit on the gradient's norm; 0 is none. Default: 1.")
@option("--lora-alpha", type=float, help="Default: twice the rank.")
@option("--seed", type=int, help="Of shuffling, dropout and fresh weights. Default: 0.")
@option("--held-out", type=float, metavar="SHARE", help="Keep this share of the samples for evaluation.")
@option("--shuffle/--no-shuffle", help="Default: shuffle each epoch.")
@too_long_option
@option("--save-every", type=float, metavar="MINUTES", help="Default: 10.")
@option("--resume", is_flag=True, help="Go on from the last checkpoint in DIR.")
@option("--overwrite", is_flag=True, help="Replace a model that DIR holds.")
@step_options
def train(
    source: str,
    data: str,
    out: str,
    resume: bool = False,
    overwrite: bool = False,
    save_every: float = 10,
    **given: Any,
) -> None:
    """Fine-tune on DATA: a .txt, .jsonl, .json, .csv or .parquet file. Ctrl-C saves and stops."""
    from castiron.train.ranks import joined  # Imported here, so that `run` starts sooner.
    from castiron.train.run import Run

    seconds_between_saves = 60 * require_number("--save-every", save_every, 0, 1e9)
    if resume and overwrite:
        raise CastironError("Give --resume or --overwrite, not both.")
    if given.get("clip") == 0:
        given["clip"] = None
    with joined() as ranks, contextlib.nullcontext() if ranks.leads else contextlib.redirect_stderr(io.StringIO()):
        with progress_bar("Reading the data") as progress:
            run = Run(source, data, out, given, resume, overwrite, progress, ranks)
        stop = _train(run, resume, seconds_between_saves)
        if run.trainer.steps == run.course.steps:
            _say(f"Saved. Try it: castiron run {shlex.quote(out)}")
            return
        _say(f"Saved step {run.trainer.steps:,}. To go on, repeat the command with --resume.")
    sys.exit(128 + stop)


def _train(run: "Run", resume: bool, seconds_between_saves: float) -> int:
    """Gives the signal that cut it short, if any did."""
    from castiron.train.ranks import RankLost

    with run.started(), _stop_requests() as stops:
        _introduce(run, resume)
        try:
            with _step_display(first := run.trainer.steps, run.course.steps) as show:
                for record in run.steps(seconds_between_saves):
                    show(record)
                    if run.ranks.sum(len(stops))[0]:
                        break
        except (OSError, SystemExit, RankLost):  # The terminal, the pipe or a rank has gone, but the work need not.
            if run.trainer.steps > first:
                run.save()
            raise
        run.save()
        run.ranks.sum(0)  # torchrun ends every rank once one exits, so none may before the save.
    return stops[0] if stops else signal.SIGTERM


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _introduce(run: "Run", resume: bool) -> None:
    trainer, course = run.trainer, run.course
    note_dropped(course.dataset)
    held_out = f"; held out: {len(course.held_out):,}" * bool(len(course.held_out))
    _say(f"Samples: {len(course.training):,}, of {course.tokens:,} tokens{held_out}.")
    ranks = f"{run.ranks.count} ranks, each on a " * (run.ranks.count > 1)
    most = max(trainer.options.batch_tokens, trainer.context)
    _say(f"Steps: {course.steps:,}, of up to {most:,} tokens, on {ranks}{trainer.device}.\n{trainer.summary}")
    if resume:
        _say(
            f"Resuming after step {trainer.steps:,}." if trainer.steps else "There is no checkpoint yet: starting anew."
        )


def note_dropped(dataset: "Dataset") -> None:
    notes = {
        "Skipped, as too long": dataset.skipped_too_long,
        "Cut to the context": dataset.cut,
        "Skipped, with nothing to predict": dataset.nothing_to_predict,
    }
    for note, count in notes.items():
        if count:
            _say(f"{note}: {count:,} of the samples.")


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects the signals that ask for a stop. A second Ctrl-C acts as usual."""
    stops: list[int] = []

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(number: int, frame: object) -> None:
        stops.append(number)
        if number == signal.SIGINT:
            restore()
            os.write(2, b" Saving after this step. Ctrl-C again quits at once.\n")

    heeded = [
        each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN
    ]  # See nohup.
    usual = {number: signal.signal(number, note) for number in (signal.SIGINT, *heeded)}
    try:
        yield stops
    finally:
        restore()


@contextlib.contextmanager
def _step_display(done: int, total: int) -> Iterator[Callable[[dict[str, float]], None]]:
    from rich import console, progress

    columns = (
        progress.BarColumn(bar_width=16),
        progress.MofNCompleteColumn(),
        "{task.description}",
        progress.TimeRemainingColumn(),
    )
    screen, in_terminal = console.Console(stderr=True), sys.stderr.isatty()
    with progress.Progress(
        *columns, console=screen, disable=not in_terminal, speed_estimate_period=_TIME_CONSTANT_SECONDS
    ) as bar:
        task, latest = bar.add_task("", total=total, completed=done), dict[str, float]()

        def show(record: dict[str, float]) -> None:
            latest.update(record)
            held_out = f"  held out {latest['held_out_loss']:.4f}" if "held_out_loss" in latest else ""
            text = f"loss {record['loss']:.4f}{held_out}  {record['tokens'] / record['seconds']:,.0f} tokens/s"
            bar.update(task, completed=record["step"], description=text)
            if not in_terminal and (record["step"] % -(-total // _LINES) == 0 or record["step"] in (done + 1, total)):
                left = (total - record["step"]) * record["seconds"]
                _say(f"step {record['step']:,}/{total:,}  {text}  {left:,.0f} s left")

        yield show
