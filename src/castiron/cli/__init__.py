"""The command line: turns arguments into calls, and a user's mistake into one message."""

import sys

import typer

from castiron.cli.bench import bench
from castiron.cli.plan import plan
from castiron.cli.run import run
from castiron.errors import CastironError

app = typer.Typer(
    help="Compile a transformer for this machine, and run it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run, plan, bench):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="castiron")
    except CastironError as error:
        sys.exit(f"Error: {error}")
