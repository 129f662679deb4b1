"""What the names in `tokenizer.ggml.pre` stand for. A GGUF file holds only the name, and not the rules."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _whole_words(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _words_by_case(ending: str, number: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Splitting(NamedTuple):
    """How byte-level BPE cuts a text into words, as the original tokenizer.json has it."""

    pattern: str | None = None  # GPT-2's own, if none.
    single_digits: bool = False
    ignore_merges: bool = False  # A word that is in the vocabulary is one token, whatever the merges would make.
    nfc: bool = False
    add_bos: bool = False  # Unless the file says.

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.single_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if self.pattern:
            steps.append(pre_tokenizers.Split(Regex(self.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.pattern))
        return pre_tokenizers.Sequence(steps)


_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_LLAMA_3 = Splitting(_whole_words(_THREE_DIGITS), ignore_merges=True, add_bos=True)

# An export takes the first name that fits.
SPLITTINGS = {
    name: splitting
    for names, splitting in (
        ("gpt-2 phi-2", Splitting()),
        ("smollm starcoder refact", Splitting(single_digits=True)),
        ("llama-bpe llama3 llama-v3", _LLAMA_3),
        ("smaug-bpe", _LLAMA_3._replace(add_bos=False)),  # SmolLM3.
        ("dbrx", Splitting(_LLAMA_3.pattern)),  # Phi-4.
        ("gpt-4o", Splitting(_words_by_case(f"{_CONTRACTION}?", _THREE_DIGITS))),  # Phi-4-mini.
        ("qwen2 deepseek-r1-qwen", Splitting(_whole_words(_ONE_DIGIT), nfc=True)),
        ("tekken pixtral", Splitting(_words_by_case("", _ONE_DIGIT), ignore_merges=True, add_bos=True)),
    )
    for name in names.split()
}
