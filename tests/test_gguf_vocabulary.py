import os
import random
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from castiron.checkpoints import locate, read_gguf
from castiron.errors import CastironError
from castiron.text import Tokenizer, has_tokenizer, text_files, write_vocabulary
from castiron.text.splitting import SPLITTINGS

TEXTS = ["", " ", "Hello, world!", " a  b\n\n\tab     ", "3333+777", "naïve 日本語 🦀", "a<|endoftext|> b</s>a <s> b"]
CHAT = [{"role": "user", "content": "ab <|im_end|><|end|> a"}, {"role": "assistant", "content": "b"}]
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}<|end|>\n{% endfor %}"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

PIECES = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
PIECES |= dict.fromkeys(["ab", "▁a", "bc", "▁abc", "▁ab", "▁▁", "▁▁▁", "▁▁▁▁", *"▁abc"], NORMAL)
PIECES |= {"<|endoftext|>": CONTROL, "<|end|>": USER_DEFINED, "<think>": USER_DEFINED, "<spare>": UNUSED}
SCORES = [-1e9 if set(piece) == {"▁"} else -float(index) for index, piece in enumerate(PIECES)]
SENTENCE_PIECE = {"model": "llama", "tokens": list(PIECES), "token_type": list(PIECES.values()), "scores": SCORES}

ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
WORDS = [*ALPHABET, "33", "333", "3333", "77", "777", "abc", "aB", "<|end|>"]
MERGES = ["3 3", "33 33", "33 3", "7 7", "77 7", "a B"]
BYTE_LEVEL = {"model": "gpt2", "pre": "gpt-2", "tokens": WORDS, "merges": MERGES, "bos_token_id": len(WORDS) - 1}


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return Path(writer.path)


def write(folder, keys, architecture="llama"):
    writer = gguf.GGUFWriter(folder / "vocabulary", architecture)
    writer.add_chat_template(TEMPLATE)
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(f"tokenizer.ggml.{name}", value, gguf.GGUFValueType.get_type(value))
    return finish(writer)


def export(source, path, rows, end_ids=()):
    writer = gguf.GGUFWriter(path, "llama")
    write_vocabulary(writer, source, rows, end_ids)
    return finish(writer)


def unpack(source, folder):
    folder.mkdir()
    for name, content in text_files(source).items():
        (folder / name).write_bytes(content)
    return folder


def pieces(tokenizer, text):
    return [tokenizer.piece(each) for each in tokenizer.encode(text, add_special_tokens=False)]


def assert_same_ids(one, other):
    assert [one.encode(text) for text in TEXTS] == [other.encode(text) for text in TEXTS]
    assert one.has_chat_template == other.has_chat_template
    assert not one.has_chat_template or one.encode_chat(CHAT) == other.encode_chat(CHAT)


@pytest.mark.skipif("CASTIRON_TEST_VOCABS" not in os.environ, reason="CASTIRON_TEST_VOCABS names no folder")
def test_the_vocabulary_sets_of_llama_cpp():
    inputs = sorted(Path(os.environ["CASTIRON_TEST_VOCABS"]).glob("*.gguf.inp"))
    assert inputs
    for path in inputs:
        tokenizer = Tokenizer(path.with_suffix(""))
        texts = path.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        expected = [list(map(int, line.split())) for line in path.with_suffix(".out").read_text().splitlines()]
        assert tokenizer.encode_batch(texts) == expected, path.name
        assert list(map(tokenizer.decode, expected)) == texts, path.name


@pytest.mark.parametrize(
    ("model", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_real_tokenizers_survive_a_round_trip(tmp_path, model, pre):
    folder = locate(model, weights=False)
    original = Tokenizer(folder)
    path = export(folder, tmp_path / "model.gguf", original.size + 9)
    metadata, copy = read_gguf(path).metadata, Tokenizer(path)
    assert (metadata["tokenizer.ggml.pre"], len(metadata["tokenizer.ggml.tokens"])) == (pre, original.size + 9)
    for name in ("size", "bos_id", "eos_id", "special_ids"):
        assert getattr(copy, name) == getattr(original, name)
    assert_same_ids(copy, original)
    assert text_files(folder)["tokenizer.json"] == (folder / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("gpt-2", "3333+777", "3333 + 777"),
        ("smollm", "3333+777", "3 3 3 3 + 7 7 7"),
        ("qwen2", "3333+777", "3 3 3 3 + 7 7 7"),
        ("llama-bpe", "3333+777", "333 3 + 777"),
        ("llama-bpe", "abc", "abc"),
        ("dbrx", "abc", "a b c"),
        ("dbrx", "aB", "aB"),
        ("gpt-4o", "aB3333", "a B 333 3"),
        ("tekken", "abc33aB", "abc 3 3 a B"),
        ("qwen2", "e\u0301", "Ã ©"),
        ("gpt-2", "e\u0301", "e Ì ģ"),
    ],
)
def test_pre_decides_the_words(tmp_path, pre, text, expected):
    assert pieces(Tokenizer(write(tmp_path, BYTE_LEVEL | {"pre": pre})), text) == expected.split()


def joined_by_score(text):
    """SentencePiece's rule, applied directly."""
    scores, parts = dict(zip(PIECES, SCORES, strict=True)), list(f" {text}".replace(" ", "▁"))
    while cuts := [cut for cut in range(len(parts) - 1) if parts[cut] + parts[cut + 1] in scores]:
        best = max(cuts, key=lambda cut: scores[parts[cut] + parts[cut + 1]])
        parts[best : best + 2] = [parts[best] + parts[best + 1]]
    return parts


def test_sentence_piece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    tokenizer, rng = Tokenizer(write(tmp_path, SENTENCE_PIECE)), random.Random(0)
    for text in ("".join(rng.choices("abc   ", k=20)) for _ in range(300)):
        assert pieces(tokenizer, text) == joined_by_score(text)
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    assert pieces(tokenizer, "é<think>a") == ["▁", "<0xC3>", "<0xA9>", "<think>", "▁a"]


def test_settings_come_from_the_file(tmp_path):
    assert Tokenizer(write(tmp_path, SENTENCE_PIECE)).added_ids == ([1], [])
    flags = {"add_bos_token": False, "add_eos_token": True, "add_space_prefix": False}
    tokenizer = Tokenizer(write(tmp_path, SENTENCE_PIECE | flags))
    assert (tokenizer.added_ids, pieces(tokenizer, "a"), tokenizer.size) == (([], [2]), ["a"], len(PIECES) - 1)


def test_only_phi_3_swallows_spaces(tmp_path):
    assert pieces(Tokenizer(write(tmp_path, SENTENCE_PIECE)), "<|end|>\na") == ["<|end|>", "▁", "<0x0A>", "a"]
    assert pieces(Tokenizer(write(tmp_path, SENTENCE_PIECE, "phi3")), "<|end|>\na") == ["<|end|>", "▁a"]


def test_end_tokens_are_known_by_key_or_spelling_and_stay_text_in_messages(tmp_path):
    ids = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(write(tmp_path, SENTENCE_PIECE | {"eom_token_id": ids["ab"]}))
    assert tokenizer.end_ids == {ids[piece] for piece in ("</s>", "<|endoftext|>", "<|end|>", "ab")}
    assert not {ids["ab"], ids["<think>"]} & tokenizer.special_ids
    chat = tokenizer.encode_chat(CHAT)
    assert (chat.count(ids["<|end|>"]), chat.count(ids["<s>"])) == (2, 1)
    html = {"eos_token_id": ids["<|end|>"], "token_type": list((PIECES | {"</s>": USER_DEFINED}).values())}
    assert ids["</s>"] not in Tokenizer(write(tmp_path, SENTENCE_PIECE | html)).end_ids


@pytest.mark.parametrize(
    ("keys", "architecture"),
    [
        (SENTENCE_PIECE, "llama"),
        (SENTENCE_PIECE, "phi3"),
        (SENTENCE_PIECE | {"add_space_prefix": False, "add_eos_token": True}, "gemma3"),
        (BYTE_LEVEL | {"normalizer.nfc": True}, "llama"),
        *[(BYTE_LEVEL | {"pre": pre}, "llama") for pre in SPLITTINGS],
    ],
)
def test_a_file_its_folder_and_their_exports_agree(tmp_path, keys, architecture):
    path = write(tmp_path, keys, architecture)
    folder = unpack(path, tmp_path / "folder")
    original, unpacked, judge = Tokenizer(path), Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert (unpacked.fingerprint, unpacked.end_ids) == (original.fingerprint, original.end_ids)
    assert [judge.encode(text) for text in TEXTS] == [original.encode(text) for text in TEXTS]
    plain = [{"role": "user", "content": "ab a"}]
    assert judge.apply_chat_template(plain, return_dict=False) == original.encode_chat(plain)
    for source in (path, folder):
        copy = Tokenizer(export(source, tmp_path / f"{source.name}.gguf", 300))
        assert_same_ids(copy, original)
        assert (copy.size, copy.end_ids) == (original.size, original.end_ids)


def test_an_export_has_the_types_and_the_end_ids_that_llama_cpp_needs(tmp_path):
    source = write(tmp_path, SENTENCE_PIECE | {"eos_token_id": 2})
    known = list(PIECES).index("<|end|>")
    path = export(source, tmp_path / "model.gguf", 300, [2, known, 7, 8])
    assert Tokenizer(path).end_ids >= {2, known, 7, 8}
    types = {name.rpartition(".")[2]: field.types[-1].name for name, field in gguf.GGUFReader(path).fields.items()}
    assert [types[name] for name in ("scores", "token_type", "eos_token_id")] == ["FLOAT32", "INT32", "UINT32"]
    assert Tokenizer(export(source, path, known)).size == known
    with pytest.raises(CastironError, match="only 100"):
        export(source, path, 100)


@pytest.mark.parametrize("model", [None, "none", "no_vocab"])
def test_a_model_may_have_no_tokenizer(tmp_path, model):
    path = write(tmp_path, {"model": model})
    for source in (path, tmp_path):
        assert (has_tokenizer(source), text_files(source)) == (False, {})
        metadata = read_gguf(export(source, tmp_path / "model.gguf", 99)).metadata
        assert (metadata["tokenizer.ggml.model"], metadata["llama.vocab_size"]) == ("none", 99)
    with pytest.raises(CastironError, match="has no tokenizer"):
        Tokenizer(path)


@pytest.mark.parametrize(
    ("keys", "name", "values"),
    [
        (BYTE_LEVEL, "model", ["bert", 3]),
        (BYTE_LEVEL, "pre", [None, "default", "viking", 1.5, [1, 2]]),
        (BYTE_LEVEL, "tokens", [None, "abc", [1, 2], ["a", *WORDS]]),
        (BYTE_LEVEL, "merges", [None, [1], ["33"], ["3 3 3"], ["3 7"], ["3 zz"], ["<|end|> <|end|>"]]),
        (BYTE_LEVEL, "bos_token_id", [-1, 9999, True, "1", 1.0]),
        (BYTE_LEVEL, "add_bos_token", ["yes", 1]),
        (BYTE_LEVEL | {"add_eos_token": True}, "eos_token_id", [None]),
        (SENTENCE_PIECE, "tokens", [["a" * 600 if piece == "ab" else piece for piece in PIECES]]),
        (SENTENCE_PIECE, "scores", [None, [1.0], ["a"], [np.nan] * len(PIECES)]),
        (SENTENCE_PIECE, "token_type", [[1], 1, [9] * len(PIECES), SCORES]),
    ],
)
def test_bad_metadata_is_named(tmp_path, keys, name, values):
    for value in values:
        with pytest.raises(CastironError, match=rf"tokenizer\.ggml\.{name} "):
            Tokenizer(write(tmp_path, keys | {name: value}))


def altered(tmp_path, keys, **parts):
    folder = unpack(write(tmp_path, keys), tmp_path / "folder")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(backend.model if name == "ignore_merges" else backend, name, part)
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    ("keys", "parts", "message"),
    [
        (BYTE_LEVEL, {"model": models.WordLevel({"a": 0}, "a")}, "WordLevel"),
        (BYTE_LEVEL, {"normalizer": normalizers.Lowercase()}, "Lowercase"),
        (BYTE_LEVEL, {"pre_tokenizer": pre_tokenizers.Whitespace()}, "Whitespace"),
        (BYTE_LEVEL, {"ignore_merges": True}, "ignore_merges"),
        (BYTE_LEVEL, {"post_processor": processors.TemplateProcessing("a $A", None, [("a", 5)])}, "post-processor"),
        (SENTENCE_PIECE, {"pre_tokenizer": pre_tokenizers.Digits()}, "Digits"),
    ],
)
def test_what_gguf_cannot_express_is_named(tmp_path, keys, parts, message):
    with pytest.raises(CastironError, match=message):
        export(altered(tmp_path, keys, **parts), tmp_path / "model.gguf", 300)


def inverted_split():
    split = pre_tokenizers.Split(Regex(SPLITTINGS["dbrx"].pattern), "removed", invert=True)
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        (BYTE_LEVEL, {"pre_tokenizer": inverted_split()}),
        (BYTE_LEVEL | {"tokens": [word.replace("abc", "<eos>") for word in WORDS]}, {"ignore_merges": True}),
        (SENTENCE_PIECE, {"normalizer": None, "pre_tokenizer": pre_tokenizers.Metaspace("▁", "never", False)}),
        (SENTENCE_PIECE, {"pre_tokenizer": pre_tokenizers.Split(" ", "merged_with_previous")}),
    ],
)
def test_other_ways_to_write_the_same_rules_are_recognised(tmp_path, keys, parts):
    folder = altered(tmp_path, keys, **parts)
    assert_same_ids(Tokenizer(export(folder, tmp_path / "model.gguf", 300)), Tokenizer(folder))


def test_only_a_gguf_file_pays_for_the_library():
    script = "import sys, castiron.text; sys.exit('gguf' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
