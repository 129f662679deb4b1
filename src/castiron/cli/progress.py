"""Progress on stderr. rich is imported only once there is something to show."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total). The bar shows in a terminal, from the first report of unfinished work."""
    with contextlib.ExitStack() as shown:

        @functools.cache
        def show() -> Callable[..., None]:
            from rich import console, progress

            bar = progress.Progress(console=console.Console(stderr=True), transient=True, redirect_stdout=False)
            return functools.partial(bar.update, shown.enter_context(bar).add_task(label))

        def report(done: int, total: int) -> None:
            if done >= total:
                shown.close()
            elif sys.stderr.isatty():
                show()(completed=done, total=total)

        yield report
