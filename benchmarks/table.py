"""A Markdown table of timings, printed a row at a time because a whole run takes minutes."""

import platform
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines often hide the product's name, but not its family.
    return f"{fields['model name']} (family {fields.get('cpu family', '?')}, model {fields.get('model', '?')})"


class Table:
    """`versions` maps each side's name to its version, with ours first."""

    def __init__(self, versions: Mapping[str, str]) -> None:
        self._versions = versions
        self._ours, *self._peers = versions

    def print_header(self, threads: int, rounds: int) -> None:
        print_conditions(self._versions, threads, rounds)
        print(
            "Median tokens/s, or seconds where marked. A ratio is the median over the rounds of our speed divided by"
            f" the peer's: above 1, {self._ours} is faster.\n"
        )
        print_titles([self._ours, *(title for peer in self._peers for title in (peer, "ratio"))])

    def print_row(self, case: str, seconds: Mapping[str, Sequence[float]], tokens: int | None) -> None:
        """`seconds` has each round's time for the sides that ran. Without `tokens`, times are shown as they are."""
        ours = seconds[self._ours]
        cells = [case, figure(ours, tokens)]
        for peer in self._peers:
            if theirs := seconds.get(peer):
                cells += [figure(theirs, tokens), speed_ratio(ours, theirs)]
            else:
                cells += ["-", "-"]
        print_cells(cells)


def print_conditions(versions: Mapping[str, str], threads: int, rounds: int) -> None:
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    print(f"{cpu_name()}; threads: {threads}; rounds: {rounds}; {libraries}.\n")


def print_titles(columns: Sequence[str], first: str = "Case") -> None:
    print_cells([first, *columns])
    print_cells(["---", *["---:"] * len(columns)])


def speed_ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Taken round by round, so that drift cancels."""
    return f"{statistics.median(their / our for their, our in zip(theirs, ours, strict=True)):.2f}"


def figure(seconds: Sequence[float], tokens: int | None) -> str:
    if tokens is None:
        return f"{statistics.median(seconds):.2f} s"
    rate = statistics.median(tokens / each for each in seconds)
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def print_cells(cells: Sequence[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)
