"""From records to samples: their ids, which of them count in the loss, and what becomes of long ones."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from castiron.data.dataset import DatasetWriter
from castiron.data.passages import Passage, passages
from castiron.data.records import Chat, Pair, Record, interpret
from castiron.data.source import BLOCK
from castiron.errors import CastironError
from castiron.text import RenderedChat, Tokenizer

TOO_LONG_CHOICES = ("error", "skip", "cut")

_BATCH_CHARACTERS = 2**20
_BATCH_ITEMS = 1024


class Options(NamedTuple):
    context: int
    too_long: str
    end_id: int | None


class _Item(NamedTuple):
    where: str
    content: Passage | Pair | RenderedChat
    characters: int


class SampleMaker:
    def __init__(self, tokenizer: Tokenizer, options: Options, out: DatasetWriter) -> None:
        self._tokenizer = tokenizer
        self._context, self._too_long = options.context, options.too_long
        self._end = [] if options.end_id is None else [options.end_id]
        self._out = out
        self._unwritten: list[int] = []  # The start of the open document's next window.

    def add_document(self, blocks: Iterable[str]) -> None:
        self._add(self._document_items(blocks))

    def add_records(self, records: Iterable[Record]) -> None:
        self._add(item for record in records for item in self._record_items(record))

    def _document_items(self, blocks: Iterable[str]) -> Iterator[_Item]:
        return (_Item("", passage, len(passage.text)) for passage in passages(blocks, self._tokenizer))

    def _record_items(self, record: Record) -> Iterator[_Item]:
        try:
            match interpret(record.fields, self._tokenizer.has_chat_template):
                case str(text):
                    yield from self._document_items(text[at : at + BLOCK] for at in range(0, len(text), BLOCK))
                case Pair(prompt, completion) as pair:
                    yield _Item(record.where, pair, len(prompt) + len(completion))
                case Chat(messages, first_reply):
                    chat = self._tokenizer.render_chat(messages, first_reply)
                    yield _Item(record.where, chat, len(chat.text))
        except CastironError as error:
            raise CastironError(f"{record.where}: {error}") from error

    def _add(self, items: Iterable[_Item]) -> None:
        for kind, run in groupby(items, key=lambda item: type(item.content)):
            for batch in _batches(run):
                places = [item.where for item in batch]
                contents: list[Any] = [item.content for item in batch]
                if kind is Passage:
                    self._add_passages(contents)
                elif kind is Pair:
                    self._add_pairs(places, contents)
                else:
                    for where, chat in zip(places, self._tokenizer.encode_rendered(contents), strict=True):
                        self._add_whole(where, chat.ids, chat.replies)

    def _add_passages(self, batch: list[Passage]) -> None:
        leading, _ = self._tokenizer.added_ids
        for passage, own in zip(batch, self._tokenizer.encode_batch([each.text for each in batch]), strict=True):
            ids = (leading if passage.opens else self._unwritten) + own + (self._end if passage.closes else [])
            if passage.opens and passage.closes and (len(ids) < 2 or not passage.text.strip()):
                self._out.nothing_to_predict += 1
                continue
            start, shortest = 0, 2 if passage.closes else self._context
            while len(window := ids[start : start + self._context]) >= shortest:
                self._out.add(window, [range(1, len(window))])
                start += self._context - 1  # A window's first token is no target, so the one before predicts it.
            self._unwritten = window

    def _add_pairs(self, places: list[str], pairs: list[Pair]) -> None:
        leading, trailing = self._tokenizer.added_ids
        empty_prompt = [] if self._tokenizer.bos_id is None else [self._tokenizer.bos_id]
        encoded = self._tokenizer.encode_batch([text for pair in pairs for text in pair], literal=True)
        for where, own, completion in zip(places, encoded[::2], encoded[1::2], strict=True):
            prompt = leading + own + trailing or empty_prompt
            ids = prompt + completion + self._end
            self._add_whole(where, ids, [range(len(prompt), len(ids))])

    def _add_whole(self, where: str, ids: list[int], targets: list[range]) -> None:
        """Add a sample that cannot be split into windows."""
        overflows = len(ids) > self._context
        targets = [range(max(target.start, 1), target.stop) for target in targets]
        if self._too_long == "cut":
            targets = [range(target.start, min(target.stop, self._context)) for target in targets]
        if not any(targets):
            self._out.nothing_to_predict += 1
        elif not overflows or self._too_long == "cut":
            self._out.cut += overflows
            self._out.add(ids[: self._context], targets)
        elif self._too_long == "skip":
            self._out.skipped_too_long += 1
        else:
            raise CastironError(
                f"{where}: The sample has {len(ids):,} tokens, and the context holds {self._context:,}. "
                "Raise --context, or choose --too-long skip or --too-long cut."
            )


def _batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        characters += item.characters
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_ITEMS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
