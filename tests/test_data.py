import csv
import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from test_text import dialogue, write_llama

from castiron.checkpoints import locate
from castiron.data import epoch_batches, load_dataset, split
from castiron.errors import CastironError
from castiron.text import Tokenizer

PAIRS = [{"prompt": 'Say "a, b; c"', "completion": "a, b; c"}, {"prompt": "Two\nlines", "completion": " naïve 🦀"}]
LIGHTHOUSE = Path(__file__).parents[1] / "examples" / "lighthouse.jsonl"


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))


@pytest.fixture(scope="module")
def gpt2():
    return Tokenizer(locate("openai-community/gpt2", weights=False))


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    """It has no template, and its pad token is its end token."""
    return Tokenizer(write_llama(tmp_path_factory.mktemp("bos"), chat_template=None, pad_token="</s>"))


@pytest.fixture
def load(tmp_path, smol):
    """Loads records, text or bytes from a file of the given name."""

    def load(content, name="data.jsonl", tokenizer=smol, context=128, **options):
        content = jsonl(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(tmp_path / name, tokenizer, context, **{"end_id": min(tokenizer.end_ids)} | options)

    return load


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache that takes files of any size."""
    monkeypatch.setenv("CASTIRON_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("castiron.data.load.SMALLEST_CACHED", 0)
    return tmp_path / "cache" / "data"


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(records, **dialect):
    writer = csv.writer(out := io.StringIO(), lineterminator="\n", **dialect)
    writer.writerows([records[0], *(record.values() for record in records)])
    return out.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out := io.BytesIO())
    return out.getvalue()


def targets(sample):
    assert not sample["loss_mask"][0]
    return sample["ids"][sample["loss_mask"]].tolist()


def test_only_assistant_turns_count(load, smol):
    chat = dialogue("Hi", "Hello", "Hello", "Bye")
    (sample,) = load([{"messages": chat}])
    assert sample["ids"].tolist() == smol.encode_chat(chat, add_generation_prompt=False)
    assert smol.decode(targets(sample)) == "Hello<|im_end|>Bye<|im_end|>"


def test_a_pair_trains_what_a_run_would_ask(load, smol):
    (sample,) = load([{"prompt": "Hi", "completion": "Hello"}])
    assert sample["ids"][: sample["loss_mask"].argmax()].tolist() == smol.encode_chat(dialogue("Hi"))
    assert smol.decode(targets(sample)) == "Hello<|im_end|>"


def test_a_prompts_own_assistant_turns_do_not_count(load, smol):
    chat = dialogue("a", "b", "c", "d")
    assert smol.decode(targets(load([{"prompt": chat[:3], "completion": chat[3:]}])[0])) == "d<|im_end|>"


@pytest.mark.parametrize("name", ["gpt2", "with_bos"])
def test_a_pair_with_no_template_learns_the_end_token(load, request, name):
    tokenizer = request.getfixturevalue(name)
    answer = [*tokenizer.encode(" b a", add_special_tokens=False), *tokenizer.end_ids]
    full, bare = load([{"prompt": prompt, "completion": " b a"} for prompt in ("ab", "")], tokenizer=tokenizer)
    assert full["ids"].tolist() == tokenizer.encode("ab") + answer
    assert bare["ids"].tolist() == [tokenizer.bos_id, *answer]
    assert targets(full) == targets(bare) == answer


@pytest.mark.parametrize(("name", "end"), [("smol", "<|im_end|>"), ("gpt2", "<|endoftext|>"), ("with_bos", "</s>")])
def test_special_tokens_are_special_only_in_text(load, request, name, end):
    tokenizer = request.getfixturevalue(name)
    pair, text = load([{"prompt": end, "completion": f"a{end}b"}, {"text": f"a{end}b"}], tokenizer=tokenizer)
    assert tokenizer.decode(targets(pair)) == f"a{end}b{end}"
    assert [targets(sample).count(*tokenizer.end_ids) for sample in (pair, text)] == [1, 2]


@pytest.mark.parametrize("context", [2, 3, 4, 7, 8, 9])
def test_windows_predict_every_token_once(load, with_bos, context):
    dataset = load("a b a b a b", "data.txt", with_bos, context)
    assert dataset[0]["ids"][0] == with_bos.bos_id
    assert [token for sample in dataset for token in targets(sample)] == [*with_bos.encode("a b a b a b")[1:], 2]
    assert set(dataset.lengths[:-1]) <= {context} and 2 <= dataset.lengths[-1] <= context


@pytest.mark.parametrize("name", ["smol", "gpt2", "with_bos"])
@pytest.mark.parametrize("unit", ["A line.\n", "Paragraph 12.\n\n", "    code()  \n", "ab ba ", "ab<|endoftext|> b"])
def test_cutting_a_text_changes_no_id(load, request, monkeypatch, name, unit):
    for module in ("source", "passages", "samples"):
        monkeypatch.setattr(f"castiron.data.{module}.BLOCK", 5000)
    tokenizer, text = request.getfixturevalue(name), unit * 2000
    dataset = load(text, "data.txt", tokenizer)
    assert [token for sample in dataset for token in targets(sample)][:-1] == tokenizer.encode(text)[1:]
    assert load([{"text": text}], tokenizer=tokenizer).fingerprint == dataset.fingerprint


def test_a_sample_does_not_depend_on_its_neighbour(load):
    one, other = (load([{"text": text}, PAIRS[0]])[1] for text in ("a", "something else"))
    assert one["ids"].tolist() == other["ids"].tolist() and targets(one) == targets(other)


def test_long_samples(load):
    records = [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "b " * 50}]
    short, long = load(records).lengths
    assert len(load(records, context=long)) == 2
    with pytest.raises(CastironError, match=rf"data\.jsonl, line 2: .* {long} tokens.* holds {long - 1}\."):
        load(records, context=long - 1)
    records.append({"prompt": "a " * 50, "completion": "b"})
    skipped, cut = (load(records, context=short + 5, too_long=choice) for choice in ("skip", "cut"))
    assert (skipped.lengths.tolist(), skipped.skipped_too_long, skipped.cut) == ([short], 2, 0)
    assert (cut.lengths.tolist(), cut.cut, cut.nothing_to_predict) == ([short, short + 5], 1, 1)
    with pytest.raises(CastironError, match=r"no usable sample.*Raise --context"):
        load(records, context=4, too_long="skip")


def test_samples_with_nothing_to_predict_are_counted(load):
    dataset = load([{"messages": dialogue("a")}, {"text": ""}, {"text": "a"}, {"text": "a b"}], end_id=None)
    assert (len(dataset), dataset.nothing_to_predict) == (1, 3)


CHATS = [{"messages": dialogue(*pair.values())} for pair in PAIRS]
SAME_DATA = {
    "list.JSON": json.dumps(PAIRS, indent=2),
    "windows.jsonl": "\ufeff" + jsonl(PAIRS).replace("\n", "\r\n\r\n"),
    "keys.jsonl": jsonl(CHATS)
    .replace('"role"', '" Role"')
    .replace('"user"', '"USER "')
    .replace("messages", "Messages"),
    "repeated_prompt.jsonl": jsonl(chat | {"prompt": "a", "id": 1} for chat in CHATS),
    "plain.csv": table(PAIRS),
    "windows.csv": "\ufeff" + table(PAIRS).replace("\n", "\r\n") + ",\r\n",
    "title.csv": "My data;\n\n" + table(PAIRS, delimiter=";").replace("prompt", " Prompt "),
    "tabs.csv": table([{"id": 1, "text": ""} | pair for pair in PAIRS], delimiter="\t"),
    "spaced.csv": table(PAIRS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "long_cell.csv": table([pair | {"notes": "a" * 200_000} for pair in PAIRS]),
    "chats.csv": table([{"messages": json.dumps(chat["messages"])} for chat in CHATS]),
    "pairs.parquet": parquet([pair | {"text": None, "image": b"\xff"} for pair in PAIRS]),
    "chats.parquet": parquet(CHATS),
}


@pytest.mark.parametrize("name", SAME_DATA)
def test_every_way_to_save_gives_the_same_samples(load, name):
    progress = []
    dataset = load(SAME_DATA[name], name, on_progress=lambda *report: progress.append(report))
    assert dataset.fingerprint == load(PAIRS).fingerprint
    assert progress[-1][0] == progress[-1][1]


MISTAKES = {
    "bytes.txt": (b"a\r\nb\ncaf\xe9", "line 3: The byte 0xe9 is not UTF-8"),
    "blank.txt": (" \n", "no usable sample"),
    "empty.jsonl": ("", "holds no records"),
    "syntax.jsonl": ('{"text": "a"}\n\n{"text": }', "line 3: This is not valid JSON"),
    "deep.jsonl": ("[" * 100_000, "line 1: .*nested too deeply"),
    "huge.jsonl": ("\n" + "a" * (2**24 + 1), "line 2: .*more than 16,777,216 characters"),
    "list.jsonl": ("[1]", "line 1: .*not an object"),
    "keys.jsonl": ([{"question": "a", "answer": "b"}], 'line 1: .*"question", "answer"'),
    "half.jsonl": ([{"prompt": "a", "completion": None}], 'line 1: .*are "prompt"'),
    "mixed.jsonl": ([PAIRS[0] | {"text": "a"}], 'line 1: .*mixes kinds.*"prompt", "completion", "text"'),
    "twice.jsonl": ([{"text": "a", "Text": "b"}], 'line 1: .*"text" appears twice'),
    "number.jsonl": ([{"prompt": "a", "completion": 4}], 'line 1: The "completion" is 4'),
    "surrogate.jsonl": ([{"text": "\ud800"}], "line 1: .*surrogate"),
    "role.jsonl": ([{"messages": [{"role": "gpt", "content": "a"}]}], r"line 1: The role of messages\[0\] is 'gpt'"),
    "sharegpt.jsonl": ([{"messages": [{"from": "gpt", "value": "a"}]}], 'line 1: .*"from", "value"'),
    "content.jsonl": ([{"messages": dialogue("a", None)}], r"line 1: The content of messages\[1\]"),
    "syntax.json": ('[\n{"text": "a"},\n]', "line [23]: This is not valid JSON"),
    "record.json": ('[{"text": "a"}, {}]', "record 2"),
    "lines.json": (PAIRS, r"rename it to \.jsonl"),
    "header.csv": ("question,answer\na,b", "no header.*question,answer"),
    "twice.csv": ("text,text\na,b", "line 1: A column appears twice"),
    "comma.csv": ('Title\ntext\n"a\nb"\nc, d', "line 5: The row has 2 cells"),
    "quote.csv": ('text\na\n"b\nc\n', "line 3: This is not valid CSV"),
    "cell.csv": ("messages\nhello", "line 2: This is not valid JSON"),
    "columns.parquet": (parquet([{"body": "a"}]), 'columns are "body"'),
    "row.parquet": (parquet([{"text": "a"}, {"text": None}]), "row 2"),
    "cut.parquet": (parquet(PAIRS)[:-9], "as Parquet"),
    "sheet.xlsx": ("", r"not a \.txt"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_are_explained(load, name):
    content, message = MISTAKES[name]
    with pytest.raises(CastironError, match=f"{name}.*{message}"):
        load(content, name)


def test_bad_arguments_are_explained(load, gpt2, tmp_path, monkeypatch):
    with pytest.raises(CastironError, match=r"Cannot read .*absent\.txt"):
        load_dataset(tmp_path / "absent.txt", gpt2, 8, end_id=0)
    for options in ({"context": 1}, {"too_long": "drop"}, {"end_id": -1}):
        with pytest.raises(CastironError, match=f"{next(iter(options))} must be"):
            load(PAIRS, **options)
    with pytest.raises(CastironError, match=r"line 1: .*no default chat template"):
        load(CHATS, tokenizer=gpt2)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(CastironError, match=r"castiron\[parquet\]"):
        load(b"", "data.parquet")


def test_the_fingerprint_follows_the_samples(load):
    chat = dialogue("a", "b", "c", "d")
    whole = load([{"messages": chat}]).fingerprint
    assert load([{"messages": chat}], context=99, too_long="cut").fingerprint == whole
    assert load([{"prompt": chat[:3], "completion": chat[3:]}]).fingerprint != whole  # Only the mask differs.
    assert load(PAIRS).fingerprint != load(PAIRS[::-1]).fingerprint


def test_a_file_is_tokenised_once(load, cache):
    records = [*PAIRS, {"text": ""}]
    first = load(records)
    again = load(records, "moved.jsonl", on_progress=lambda *_: pytest.fail("It was read again."))
    assert (again.fingerprint, again.nothing_to_predict, targets(again[1])) == (first.fingerprint, 1, targets(first[1]))
    assert cache.stat().st_mode & 0o777 == 0o700


def test_the_cache_is_never_stale(load, cache, gpt2):
    records = [{"text": "a b c d"}]
    changes = [{}, {"tokenizer": gpt2, "end_id": 2}, {"context": 3}, {"end_id": None}, {"name": "data.txt"}]
    datasets = [load(records, **change) for change in changes] + [load([{"text": "a b c e"}])]
    assert len({dataset.fingerprint for dataset in datasets}) == len(list(cache.iterdir())) == 6


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-4], lambda data: b"\xff" + data[1:]])
def test_a_damaged_entry_is_made_again(load, cache, damage):
    expected = load(PAIRS)[0]["ids"].tolist()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert load(PAIRS)[0]["ids"].tolist() == expected


def test_an_unfinished_load_leaves_no_entry(load, cache, tmp_path):
    cache.mkdir(parents=True)
    (cache / "killed.draft").touch()
    os.utime(cache / "killed.draft", (0, 0))
    with pytest.raises(CastironError, match="changed while"):
        load(PAIRS, on_progress=lambda *_: (tmp_path / "data.jsonl").write_text(""))
    assert not list(cache.iterdir())


def test_an_unwritable_cache_is_no_cache(load, cache):
    cache.parent.write_text("A file stands in the way.")
    assert len(load(PAIRS)) == 2


def test_the_example(smol):
    dataset = load_dataset(LIGHTHOUSE, smol, 128, end_id=None)
    assert (len(dataset), dataset.nothing_to_predict) == (80, 0)
    assert "What colour is the Skerry Point lighthouse?" in smol.decode(dataset[0]["ids"].tolist())


@pytest.mark.parametrize(("count", "share", "held"), [(100, 0.1, 10), (2, 0.001, 1), (2, 0.99, 1), (1, 0, 0)])
def test_split(count, share, held):
    train, held_out = split(count, share, seed=0)
    assert len(held_out) == held and sorted([*train, *held_out]) == list(range(count))


@pytest.mark.parametrize(("count", "share"), [(1, 0.1), (9, 1), (9, 10), (9, -0.1), (9, float("nan"))])
def test_an_impossible_split_is_explained(count, share):
    with pytest.raises(CastironError, match="held-out"):
        split(count, share, seed=0)


@pytest.mark.parametrize("shuffle", [True, False])
def test_steps_hold_every_sample_once(shuffle):
    lengths, indices = np.random.default_rng(0).integers(2, 600, 5000), np.arange(0, 5000, 2)
    steps = epoch_batches(lengths, indices, 512, seed=1, epoch=0, shuffle=shuffle)
    order = np.concatenate(steps).tolist()
    assert sorted(order) == indices.tolist() and (order != sorted(order)) == shuffle
    assert all(len(step) == 1 or 0 < lengths[step].sum() <= 512 for step in steps)
    assert np.mean([min(lengths[step].sum(), 512) for step in steps]) / 512 > (0.95 if shuffle else 0.75)
    assert epoch_batches(lengths, [], 512, seed=1, epoch=0, shuffle=shuffle) == []


def test_the_order_is_the_same_in_every_release():
    def steps(seed, epoch):
        return [step.tolist() for step in epoch_batches(range(2, 12), range(10), 20, seed, epoch)]

    assert steps(0, 0) == [[6, 4, 1, 0], [8, 7], [9, 3, 2], [5]]
    assert steps(0, 1) == [[3, 9, 0], [7, 2, 4], [1, 6, 5], [8]]
    assert steps(1, 0) not in (steps(0, 0), steps(0, 1))
    assert split(10, 0.3, seed=0)[1].tolist() == [3, 6, 8]
