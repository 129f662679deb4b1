"""The command line: turns arguments into calls, and a user's mistake into one message."""

import sys

import click

from castiron.cli.bench import bench
from castiron.cli.plan import plan
from castiron.cli.run import run
from castiron.errors import CastironError


@click.group(commands=[run, plan, bench], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="castiron")
def castiron() -> None:
    """Compile a transformer for this machine, and run it."""


def main() -> None:
    try:
        castiron(prog_name="castiron")
    except CastironError as error:
        sys.exit(f"Error: {error}")
