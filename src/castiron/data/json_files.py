"""Records from .jsonl and .json files."""

from collections.abc import Iterator

from castiron.data.records import Record, parse_json
from castiron.data.source import LONGEST_RECORD, Source, oversized
from castiron.errors import CastironError

LARGEST_JSON = 2**30  # In bytes. Unlike the other formats, it is parsed whole.


def read_jsonl(source: Source) -> Iterator[Record]:
    for number, line in enumerate(source.lines(), 1):
        if line.strip():
            try:
                fields = parse_json(line)
            except CastironError as error:
                raise CastironError(f"{source.at(number)}: {error} Each line must hold one whole record.") from error
            yield Record(source.at(number), fields)


def read_json(source: Source) -> Iterator[Record]:
    records = _parse_list(Source(source.path, source.size, on_progress=lambda done, total: None))
    for number, fields in enumerate(records, 1):
        if len(str(fields)) > LONGEST_RECORD:
            raise oversized(source.at(number, "record"))
        yield Record(source.at(number, "record"), fields)
        source.on_progress(number, len(records))


def _parse_list(source: Source) -> list[object]:
    if source.size > LARGEST_JSON:
        raise CastironError(f"{source.path} has more than {LARGEST_JSON:,} bytes. Save it as .jsonl, a record a line.")
    text = "".join(source.blocks())
    if not text.lstrip().startswith("["):
        raise CastironError(
            f"{source.path} does not start with a list of records. Put them in [ ], or, if it has one record on each "
            "line, rename it to .jsonl."
        )
    try:
        records = parse_json(text)
    except CastironError as error:
        line = getattr(error.__cause__, "lineno", None)
        raise CastironError(f"{source.at(line) if line else source.path}: {error}") from error
    assert isinstance(records, list)
    return records
