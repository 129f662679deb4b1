"""The command line: turns arguments into calls, and a user's mistake into one message."""

import io
import sys

import click

from castiron.cli.bench import bench
from castiron.cli.check import check
from castiron.cli.evaluate import evaluate
from castiron.cli.export import export
from castiron.cli.plan import plan
from castiron.cli.run import run
from castiron.cli.serve import serve
from castiron.cli.train import train
from castiron.errors import CastironError


@click.group(
    commands=[run, serve, train, evaluate, plan, bench, check, export],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="castiron")
def castiron() -> None:
    """Compile a transformer for this machine, and run or fine-tune it."""


def main() -> None:
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    try:
        castiron(prog_name="castiron")
    except (CastironError, OSError) as error:
        sys.exit(f"Error: {error}")
