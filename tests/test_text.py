import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from castiron.checkpoints import locate
from castiron.errors import CastironError
from castiron.generate.grammar import Vocabulary
from castiron.text import TextStream, Tokenizer

TEXTS = ["", "Hello, world!", " a  b\n\n\tab ", "3333+777", "naïve 日本語 🦀🦀", "a<|endoftext|>b</s>a <s> b"]
CHAT = [
    {"role": "system", "content": "a <b> é"},
    {"role": "user", "content": " ab {{ 7 * 7 }} 🦀\n"},
    {"role": "assistant", "content": "b a"},
    {"role": "user", "content": "ab"},
]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role == 'bad' %}{{ raise_exception('no such role') }}{% endif %}
    {% if message.role == 'system' %}{{ message | tojson }}{% continue %}{% endif %}
{{ message.role }}: {% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
{% endfor %}{% if add_generation_prompt and tools is none %}{{ strftime_now('%%') }}{% endif %}"""


def write_llama(folder, **config):
    """A tiny tokenizer in the style of Llama 2, whose merges can reach the special token </s>."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab</s>\ufffd"]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("<", "/"), ("s", ">"), ("</", "s>")]
    pieces += [left + right for left, right in merges[:-1]]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.enable_truncation(4)
    backend.enable_padding(length=64, pad_token="<unk>")
    backend.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "smol": locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False),
        "gpt2": locate("openai-community/gpt2", weights=False),
        "llama": write_llama(tmp_path_factory.mktemp("llama")),
        "legacy": write_llama(tmp_path_factory.mktemp("legacy"), legacy=True),
        "extended": write_llama(
            tmp_path_factory.mktemp("extended"),
            added_tokens_decoder={
                "2": {"content": "</s>", "rstrip": True, "normalized": False, "special": True},
                "272": {"content": "<b>", "special": False},
            },
            pad_token="<pad>",
            chat_template=[{"name": "tool_use", "template": "a"}, {"name": "default", "template": TEMPLATE}],
        ),
    }


@pytest.fixture(scope="module")
def ours(folders):
    return {name: Tokenizer(folder) for name, folder in folders.items()}


@pytest.mark.parametrize("name", ["smol", "gpt2", "llama", "legacy", "extended"])
def test_agrees_with_transformers(folders, ours, name):
    tokenizer, judge = ours[name], AutoTokenizer.from_pretrained(folders[name])
    assert (tokenizer.size, tokenizer.bos_id) == (len(judge), judge.bos_token_id)
    assert tokenizer.end_ids == {judge.eos_token_id}
    assert tokenizer.has_chat_template == bool(judge.chat_template)
    for flag in (True, False):
        for text in TEXTS:
            ids = tokenizer.encode(text, add_special_tokens=flag)
            assert ids == judge.encode(text, add_special_tokens=flag)
            assert tokenizer.decode(ids, skip_special_tokens=flag) == judge.decode(ids, skip_special_tokens=flag)
        if tokenizer.has_chat_template:
            expected = judge.apply_chat_template(CHAT, add_generation_prompt=flag, return_dict=False)
            assert tokenizer.encode_chat(CHAT, add_generation_prompt=flag) == expected


def test_digits_split_as_the_models_own_file_says(folders, ours):
    # AutoTokenizer in transformers 5 swaps SmolLM2's pre-tokenizer for GPT-2's, which groups this whitespace otherwise.
    text = "a  1\n\n2. ½"
    assert ours["smol"].encode(text) == PreTrainedTokenizerFast.from_pretrained(folders["smol"]).encode(text)


@pytest.mark.parametrize(("name", "spelling"), [("smol", "<|im_end|>"), ("llama", "</s>"), ("llama", "<s>")])
def test_a_message_cannot_spell_a_special_token(ours, name, spelling):
    tokenizer = ours[name]

    def encode(text):
        parts = [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]
        nested = {"role": "system", "content": f"a {text}{text} 1", "calls": [{text: text}]}
        return tokenizer.encode_chat([nested, {"role": text, "content": parts}])

    spelled, plain = encode(spelling), encode("PLAIN")
    assert [i for i in spelled if i in tokenizer.special_ids] == [i for i in plain if i in tokenizer.special_ids]
    assert tokenizer.decode(spelled) == tokenizer.decode(plain).replace("PLAIN", spelling)


def test_the_template_file_wins_and_writes_the_only_bos(tmp_path):
    (write_llama(tmp_path) / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}", "utf-8-sig")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "{{ 1 }}"}])) == "<s>{{ 1 }}"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("hello", "list of one or more"),
        ([], "list of one or more"),
        (["hello"], r"messages\[0\] must be a mapping"),
        ([{"content": "a"}], "role"),
        ([{"role": "user", "content": 1}], "content"),
        ([{"role": "user", "content": [{"type": "image"}]}], "Only text"),
        ([{"role": "user", "content": "\ud800"}], "surrogate"),
        ([{"role": "user", "content": "a", "name": b"</s>"}], "bytes"),
        ([{"role": "bad", "content": "a"}], "no such role"),
    ],
)
def test_bad_messages_are_explained(ours, messages, message):
    with pytest.raises(CastironError, match=message):
        ours["llama"].encode_chat(messages)


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no default chat"), ("{% if %}", "not valid"), ("{{ 1 / 0 }}", "zero"), ("{{ messages.pop() }}", "unsafe")],
)
def test_bad_templates_are_explained(tmp_path, template, message):
    with pytest.raises(CastironError, match=message):
        Tokenizer(write_llama(tmp_path, chat_template=template)).encode_chat(CHAT)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_damaged_file_is_named(tmp_path, name):
    with pytest.raises(CastironError, match=r"tokenizer\.json is missing"):
        Tokenizer(tmp_path)
    (write_llama(tmp_path) / name).write_bytes(b'{"\xff')
    with pytest.raises(CastironError, match=name):
        Tokenizer(tmp_path)


def test_bad_arguments_are_explained(ours):
    tokenizer = ours["llama"]
    for text, message in [(b"a", "not bytes"), ("a\udc80", "surrogate")]:
        with pytest.raises(CastironError, match=message):
            tokenizer.encode(text)
    with pytest.raises(CastironError, match="integers from 0"):
        tokenizer.decode([-1])
    with pytest.raises(CastironError, match="empty"):
        TextStream(tokenizer, stop=[""])


def test_size_allows_for_gaps(tmp_path):
    tokenizers.Tokenizer(models.BPE({"a": 0, "b": 9}, [])).save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).size == 10


def test_threads_share_a_tokenizer(folders, ours):
    chats = [[{"role": "user", "content": "</s>" * count}] for count in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(Tokenizer(folders["llama"]).encode_chat, chats))
    assert results == [ours["llama"].encode_chat(chat) for chat in chats]


def test_plain_text_does_not_import_jinja(folders):
    script = "import sys, pathlib, castiron.text as t; t.Tokenizer(pathlib.Path(sys.argv[1])).encode('a')"
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert 'jinja2' not in sys.modules", folders["llama"]], check=True
    )


def streamed(stream, ids):
    return "".join(map(stream.push, ids)) + stream.flush()


@pytest.mark.parametrize("name", ["smol", "gpt2", "llama"])
def test_the_stream_equals_the_whole_text(ours, name):
    tokenizer, rng = ours[name], random.Random(0)
    runs = [tokenizer.encode(text) for text in [*TEXTS, "🦀", "日本", "\ufffd", " "]] + [[tokenizer.size + 1]]
    for _ in range(2000):  # Runs cut at random give split, cut and invalid characters.
        ids = [i for run in rng.choices(runs, k=4) for i in run[rng.randrange(3) : rng.randrange(20)]]
        assert streamed(TextStream(tokenizer), ids) == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["smol", "gpt2", "llama"])
def test_the_bytes_of_the_tokens_join_to_the_text(ours, name):
    text = "A naïve\u00ad fox,\t🦊 日本語\x7f"
    assert b"".join(map(ours[name].bytes_of, ours[name].encode(text, False))).lstrip() == text.encode()


@pytest.mark.parametrize("name", ["smol", "gpt2", "llama"])
def test_a_schema_gets_its_own_text_even_if_that_spells_a_special_token(ours, name):
    tokenizer, ids = ours[name], []
    value = {"naïve 🦊": tokenizer.piece(tokenizer.eos_id) + " and on"}
    ends = sorted({tokenizer.eos_id, min(tokenizer.special_ids)})
    grammar = Vocabulary(tokenizer, tokenizer.size, ends).grammar({"const": value})
    while (allowed := np.flatnonzero(np.unpackbits(grammar(ids).view(np.uint8), bitorder="little")).tolist()) != ends:
        ids.append(allowed[0])
    assert json.loads(tokenizer.decode(ids, skip_special_tokens=True)) == value


def test_context_keeps_the_first_space(ours):
    tokenizer = ours["llama"]
    word = tokenizer.encode("b", add_special_tokens=False)
    assert streamed(TextStream(tokenizer, context=tokenizer.encode("a🦀</s>")), word) == " b"
    assert streamed(TextStream(tokenizer, context=tokenizer.encode("")), word) == "b"


@pytest.mark.parametrize(
    ("stop", "shown", "stopped"),
    [
        (["o thr"], "one tw", True),
        (["wo", " tw"], "one", True),
        (["one"], "", True),
        (["🦀"], "one two three ", True),
        (["two four", "🦀!"], "one two three 🦀", False),
    ],
)
@pytest.mark.parametrize("name", ["smol", "llama"])
def test_stop_strings(ours, name, stop, shown, stopped):
    stream = TextStream(ours[name], stop)
    assert (streamed(stream, ours[name].encode("one two three 🦀")), stream.stopped) == (shown, stopped)
    assert stream.flush() == ""


def test_text_is_shown_as_soon_as_it_is_safe(ours):
    stream = TextStream(ours["smol"], ["two four"])
    assert [stream.push(token) for token in ours["smol"].encode("one two three")] == ["one", " ", "two three"]
    stray_byte = ours["smol"].encode("🦀")[-1]
    assert [stream.push(stray_byte) for _ in range(9)] == ["", *"\ufffd" * 8]


def loop(body, header=""):
    ask = "{% if add_generation_prompt %}{{ '" + header + "' }}{% endif %}"
    return "{% for m in messages %}" + body + "{% endfor %}" + ask


CHATML = loop("{{ '<s>' + m.role + '\n' + m.content + '</s>\n' }}", "<s>assistant\n")
# For each style, a template and how it writes a reply.
STYLES = {
    "chatml": (CHATML, lambda text: f"{text}</s>"),
    "llama2": (
        loop(
            "{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content.strip() + ' [/INST]' }}"
            "{% else %}{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}"
        ),
        lambda text: f" {text.strip()} </s>",
    ),
    "llama3": (
        "{{ bos_token }}"
        + loop("{{ '<h>' + m.role + '</h>\n\n' + m.content | trim + '<end>' }}", "<h>assistant</h>\n\n"),
        lambda text: f"{text.strip()}<end>",
    ),
    "gemma": (
        "{{ bos_token }}"
        + loop(
            "{{ '<h>' + m.role | replace('assistant', 'model') + '\n' + m.content | trim + '<end>\n' }}", "<h>model\n"
        ),
        lambda text: f"{text.strip()}<end>",
    ),
    "mistral": (
        "{{ bos_token }}"
        + loop("{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}"),
        lambda text: f" {text}</s>",
    ),
    "no end token": (loop("{{ m.role + ':\n' + m.content | trim + '\n' }}", "assistant:\n"), str.strip),
}


def replies(tokenizer, messages, first_reply=0):
    (chat,) = tokenizer.encode_rendered([tokenizer.render_chat(messages, first_reply)])
    assert chat.ids == tokenizer.encode_chat(messages, add_generation_prompt=False)
    # The decoder drops the space that opens a text, so give it a token to follow.
    return [tokenizer.decode([1, *chat.ids[reply.start : reply.stop]]).removeprefix("<s>") for reply in chat.replies]


def dialogue(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize("style", STYLES)
def test_replies_are_found_without_generation_tags(tmp_path, style):
    template, written = STYLES[style]
    tokenizer = Tokenizer(write_llama(tmp_path, chat_template=template, extra_special_tokens=["<h>", "</h>", "<end>"]))
    answers = ["ab", "", " \n", "\n a 🦀 \n", "42", "a</s>b<end>", "assistant:\n [/INST] b"]
    chat = dialogue(*(text for answer in answers for text in (answer, answer)), "unanswered")
    assert replies(tokenizer, chat) == [written(answer) for answer in answers if written(answer)]
    assert replies(tokenizer, chat, first_reply=12) == [written(answers[-1])]


def test_replies_in_a_real_template(ours):
    tokenizer = ours["smol"]
    (chat,) = tokenizer.encode_rendered([tokenizer.render_chat(dialogue("Hi", "Hi", "Bye", ""))])
    expected = [tokenizer.encode("Hi<|im_end|>"), tokenizer.encode("<|im_end|>")]
    assert [chat.ids[reply.start : reply.stop] for reply in chat.replies] == expected


def test_replies_when_the_template_drops_earlier_reasoning(tmp_path):
    template = CHATML.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
    tokenizer = Tokenizer(write_llama(tmp_path, chat_template=template))
    chat = dialogue("a", "<think>a</think>b", "a", "<think>b</think>a")
    assert replies(tokenizer, chat) == ["b</s>", "<think>b</think>a</s>"]


def test_a_header_that_swallows_whitespace_is_no_reply(tmp_path):
    header = {"272": {"content": "<h>", "rstrip": True, "special": True}}
    template = loop("<h>{{ m.content }}</s>", "<h>")
    tokenizer = Tokenizer(write_llama(tmp_path, chat_template=template, added_tokens_decoder=header))
    assert replies(tokenizer, dialogue("a", "  b")) == ["b</s>"]


def test_a_long_chat_is_rendered_a_fixed_number_of_times(tmp_path, monkeypatch):
    renders = []
    clock = SimpleNamespace(now=lambda: SimpleNamespace(strftime=renders.append))
    monkeypatch.setattr("castiron.text.template.datetime", clock)
    tokenizer = Tokenizer(write_llama(tmp_path, chat_template="{% set _ = strftime_now('') %}" + CHATML))
    assert len(tokenizer.render_chat(dialogue(*"ab" * 1000)).replies) == 1000
    assert len(renders) <= 4


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ messages[0].content }}", r"leaves out messages\[1\]"), (loop("{{ m.content | length }}"), "rewrites")],
)
def test_a_template_that_hides_the_replies_is_refused(tmp_path, template, message):
    with pytest.raises(CastironError, match=message):
        Tokenizer(write_llama(tmp_path, chat_template=template)).render_chat(dialogue("a", "b"))


@pytest.mark.parametrize("name", ["smol", "gpt2", "llama"])
def test_batches_equal_single_texts(ours, name):
    tokenizer = ours[name]
    before, after = tokenizer.added_ids
    assert [before + ids + after for ids in tokenizer.encode_batch(TEXTS)] == list(map(tokenizer.encode, TEXTS))
    (literal,) = tokenizer.encode_batch(TEXTS[-1:], literal=True)
    assert tokenizer.special_ids.isdisjoint(literal)
    assert tokenizer.decode(literal) == TEXTS[-1]


def test_the_fingerprint_follows_the_files(tmp_path, ours):
    assert Tokenizer(write_llama(tmp_path)).fingerprint == ours["llama"].fingerprint != ours["legacy"].fingerprint
    assert Tokenizer(write_llama(tmp_path, chat_template=CHATML)).fingerprint != ours["llama"].fingerprint
