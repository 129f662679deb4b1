"""Records from .csv and .parquet files."""

import csv
from collections.abc import Iterator
from itertools import islice

from castiron.data.records import EXPECTED, KEYS, Record, listed, names_a_kind, plain
from castiron.data.source import LONGEST_RECORD, Source, oversized
from castiron.errors import CastironError

_DELIMITERS = ",;\t|"
_LAST_HEADER_LINE = 100


def read_csv(source: Source) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    lines = source.lines()
    header_line, header, delimiter, spaced = _find_header(source, lines)
    columns = _known_columns(source.at(header_line), header)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    where = source.at(header_line + 1)
    try:
        for row in rows:
            if "".join(row[len(header) :]).strip():
                raise CastironError(
                    f"{where}: The row has {len(row)} cells, and the header has {len(header)}. "
                    f"Put double quotes around each cell that holds {delimiter!r}."
                )
            if "".join(row).strip() and list(map(plain, row)) != list(map(plain, header)):
                yield Record(where, {name: cell for name, cell in zip(header, row, strict=False) if name in columns})
            where = source.at(header_line + rows.line_num + 1)
    except csv.Error as error:
        raise CastironError(
            f"{where}: This is not valid CSV ({error}). Close each quoted cell, and double the quotes inside it."
        ) from error


def read_parquet(source: Source) -> Iterator[Record]:
    try:
        import pyarrow.parquet  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError as error:
        raise CastironError(f"Reading {source.path} needs pyarrow. Run: pip install 'castiron[parquet]'") from error

    try:
        with pyarrow.parquet.ParquetFile(source.path, buffer_size=2**20, pre_buffer=False) as table:
            columns = _known_columns(str(source.path), table.schema_arrow.names)
            batches = table.iter_batches(batch_size=256, columns=columns)
            for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if len(str(fields)) > LONGEST_RECORD:
                    raise oversized(source.at(number, "row"))
                yield Record(source.at(number, "row"), fields)
                source.on_progress(number, table.metadata.num_rows)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise CastironError(f"Cannot read {source.path} as Parquet ({error}). Export or download it again.") from error


def _find_header(source: Source, lines: Iterator[str]) -> tuple[int, list[str], str, bool]:
    """The first line that names a kind of record, under any title. It also shows the delimiter."""
    first = ""
    for number, line in enumerate(islice(lines, _LAST_HEADER_LINE), 1):
        for delimiter in _DELIMITERS:
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if names_a_kind(header):
                # A space that opens a cell is part of its text, unless the header shows that it is only layout.
                spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
                return number, header, delimiter, spaced
        first = first or line.strip()
    raise CastironError(
        f"{source.path} has no header that names {EXPECTED}. It starts with {first[:100]!r}. Add or rename columns."
    )


def _known_columns(where: str, header: list[str]) -> list[str]:
    if not names_a_kind(header):
        raise CastironError(f"{where}: The columns are {listed(header)}. Rename them to {EXPECTED}.")
    columns = [name for name in header if plain(name) in KEYS]
    if len(set(map(plain, columns))) < len(columns):
        raise CastironError(f"{where}: A column appears twice among {listed(columns)}. Remove one.")
    return columns
