"""A data file as blocks or lines of text, in bounded memory."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from castiron.errors import CastironError

LONGEST_RECORD = 2**24  # In characters.
BLOCK = 2**17

_UNDECODABLE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Source:
    path: Path
    size: int
    on_progress: Callable[[int, int], None]

    def at(self, number: int, unit: str = "line") -> str:
        return f"{self.path}, {unit} {number}"

    def blocks(self) -> Iterator[str]:
        """The text, with every kind of line end as a line feed."""
        line = 1
        with (
            reading(self.path),
            self.path.open("rb") as file,
            io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text,
        ):
            while block := text.read(BLOCK):
                if stray := _UNDECODABLE.search(block):
                    line += block.count("\n", 0, stray.start())
                    raise CastironError(
                        f"{self.at(line)}: The byte {ord(stray[0]) & 0xFF:#x} is not UTF-8. Save the file as UTF-8."
                    )
                line += block.count("\n")
                yield block
                self.on_progress(file.tell(), self.size)

    def lines(self) -> Iterator[str]:
        number, line = 1, ""
        for block in self.blocks():
            rest_of_line, *starts = block.split("\n")
            line += rest_of_line
            if len(line) > LONGEST_RECORD:
                raise oversized(self.at(number))
            for start in starts:
                yield line + "\n"
                number, line = number + 1, start
        yield line


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise CastironError(f"Cannot read {path} ({cause}). Check the path and its permissions.") from error


def oversized(where: str) -> CastironError:
    return CastironError(
        f"{where}: The record has more than {LONGEST_RECORD:,} characters. Split it, or put long text in a .txt file."
    )
