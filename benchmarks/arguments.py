"""The options that every timing benchmark takes."""

import argparse
from collections.abc import Collection, Sequence
from typing import Protocol


class Named(Protocol):
    @property
    def name(self) -> str: ...


def parse(parser: argparse.ArgumentParser, cases: Sequence[Named], peers: Collection[str]) -> argparse.Namespace:
    """The parser's own options and the shared ones, with the chosen cases as `cases`. Exits after --list."""
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="cases with any of these in their name")
    parser.add_argument("--peers", nargs="*", choices=peers, default=list(peers), help="default: all; bare: none")
    parser.add_argument("--threads", type=int, default=2, help="for every side (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each side in a case (default: %(default)s)")
    parser.add_argument("--list", action="store_true", help="name the cases and run nothing")
    options = parser.parse_args()

    options.cases = [case for case in cases if any(text.lower() in case.name.lower() for text in options.only)]
    if not options.cases:
        parser.error("--only matches no case. See --list.")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1.")
    if options.list:
        print(*(case.name for case in options.cases), sep="\n")
        parser.exit()
    return options
