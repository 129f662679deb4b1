"""GGUF's two kinds of tokenizer, each as BPE in the `tokenizers` library."""

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers

from castiron.text.gguf_keys import Kind, TokenizerKeys
from castiron.text.splitting import SPLITTINGS, Splitting

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # As SentencePiece spells it.
_LONGEST_PIECE = 512  # Finding a piece's merges takes quadratic time.


def splitting_of(keys: TokenizerKeys) -> Splitting:
    if (name := keys.required("pre", str)) not in SPLITTINGS:
        keys.refuse(
            "pre", f"is {name!r:.40}, which is not supported", f"Use a file with one of {', '.join(SPLITTINGS)}"
        )
    return SPLITTINGS[name]


def byte_level(keys: TokenizerKeys, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    splitting, merges = splitting_of(keys), keys.required("merges", list)
    fault = "must hold pairs of tokens that join to make a token"
    # The library checks merges itself, but panics at one with more bytes than any token. A character has up to 4.
    safe = max(map(len, vocabulary)) // 4
    if any(merge.replace(" ", "") not in vocabulary for merge in merges if len(merge) > safe):
        keys.refuse("merges", fault)
    try:
        model = models.BPE(
            vocabulary, [tuple(merge.split(" ")) for merge in merges], ignore_merges=splitting.ignore_merges
        )
    except Exception:  # The tokenizers library raises plain Exception.
        keys.refuse("merges", fault)
    backend = tokenizers.Tokenizer(model)
    if keys.optional("normalizer.nfc", bool, splitting.nfc):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = splitting.pre_tokenizer()
    backend.decoder = decoders.ByteLevel()
    return backend


def sentence_piece(keys: TokenizerKeys, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    unknown_id = keys.token_id("unknown_token_id")
    unknown = {} if unknown_id is None else {"unk_token": keys.tokens[unknown_id]}
    model = models.BPE(vocabulary, _merges(keys, vocabulary), fuse_unk=True, byte_fallback=True, **unknown)
    reading: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    writing = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.optional("add_space_prefix", bool, True):  # At the start, and also after each added token.
        reading.insert(0, normalizers.Prepend(SPACE))
        writing.append(decoders.Strip(" ", left=1))
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(reading)
    backend.decoder = decoders.Sequence(writing)
    return backend


def _merges(keys: TokenizerKeys, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the piece with the best score, so every cut of a piece is a merge.

    Of equal scores, which runs of spaces have, it takes the leftmost. That is the run that has grown the longest.
    """
    tokens, size = keys.tokens, len(vocabulary)
    lengths = np.fromiter(map(len, tokens), np.int64, size)
    order = np.lexsort((-lengths, -keys.scores[:size]))
    order = order[~np.isin(keys.kinds[order], (Kind.UNKNOWN, Kind.CONTROL, Kind.BYTE))]
    if lengths[order].max(initial=0) > _LONGEST_PIECE:
        keys.refuse("tokens", f"holds a piece of more than {_LONGEST_PIECE} characters")
    return [
        (left, right)
        for piece in map(tokens.__getitem__, order.tolist())
        for cut in range(len(piece) - 1, 0, -1)
        if (left := piece[:cut]) in vocabulary and (right := piece[cut:]) in vocabulary
    ]
