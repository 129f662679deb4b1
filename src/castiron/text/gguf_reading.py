"""The tokenizer that a GGUF file describes."""

from pathlib import Path

import numpy as np
from tokenizers import AddedToken, processors

from castiron.checkpoints import read_gguf
from castiron.errors import CastironError
from castiron.machine import collector_paused
from castiron.text.files import TokenizerFiles
from castiron.text.gguf_keys import (
    END_KEYS,
    END_SPELLINGS,
    PHI_3_UNSTRIPPED,
    TEMPLATE_KEY,
    Kind,
    TokenizerKeys,
    names_phi_3,
)
from castiron.text.gguf_models import byte_level, sentence_piece, splitting_of

_MODELS = {"gpt2": byte_level, "llama": sentence_piece}
NAMED_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}


def read_keys(path: Path) -> TokenizerKeys:
    return TokenizerKeys(path, read_gguf(path).metadata)


@collector_paused()  # A tuple for each merge would set off collections that take a third of the time.
def read_gguf_tokenizer(path: Path) -> TokenizerFiles:
    keys = read_keys(path)
    if not keys.has_tokenizer:
        raise CastironError(f"{path} has no tokenizer. Give token ids, or use a file that has one.")
    if (model := keys.required("model", str)) not in _MODELS:
        keys.refuse("model", f"is {model!r:.40}, which is not supported", 'Use a file with "gpt2" or "llama"')
    ids = {key: found for key in (*NAMED_KEYS.values(), *END_KEYS) if (found := keys.token_id(key)) is not None}
    tokens, size = keys.tokens, max(keys.unpadded_size(), max(ids.values(), default=0) + 1)
    vocabulary = dict(zip(tokens, range(size), strict=False))
    if len(vocabulary) < size:
        twice = next(token for index, token in enumerate(tokens) if vocabulary[token] != index)
        keys.refuse("tokens", f"holds {twice!r:.40} twice")

    kinds = keys.kinds[:size]
    end_ids = {ids[key] for key in END_KEYS if key in ids}
    end_ids |= {vocabulary[spelling] for spelling in END_SPELLINGS if spelling in vocabulary}
    if "</s>" in vocabulary and kinds[vocabulary["</s>"]] == Kind.CONTROL:  # To Gemma and Qwen it is only HTML.
        end_ids.add(vocabulary["</s>"])
    # Converters have given markers the wrong type, but an ordinary word that is named as one must stay a word.
    special = {each for each in end_ids.union(ids.values()) if len(tokens[each]) > 2 and tokens[each][0] in "<["}
    special.update(np.flatnonzero((kinds == Kind.CONTROL) | (kinds == Kind.UNKNOWN)).tolist())
    added = sorted(special.union(np.flatnonzero(kinds == Kind.USER_DEFINED).tolist()))

    backend = _MODELS[model](keys, vocabulary)
    strips = strips_spaces(keys)
    backend.add_tokens([_added_token(tokens[each], each in special, strips) for each in added])
    backend.post_processor = _post_processor(keys, model == "llama" or splitting_of(keys).add_bos)
    named = {name: tokens[ids[key]] for name, key in NAMED_KEYS.items() if ids.get(key) in special}
    return TokenizerFiles(backend, named, keys.optional(TEMPLATE_KEY, str, "") or None, frozenset(end_ids))


def strips_spaces(keys: TokenizerKeys) -> bool:
    """Whether this is Phi-3's tokenizer."""
    named = any(names_phi_3(keys.metadata.get(key)) for key in ("general.name", "general.architecture"))
    return named and keys.required("model", str) == "llama" and {*PHI_3_UNSTRIPPED, "</s>"}.issubset(keys.tokens)


def _added_token(spelling: str, special: bool, strips: bool) -> AddedToken:
    return AddedToken(spelling, special=special, normalized=False, rstrip=strips and spelling not in PHI_3_UNSTRIPPED)


def _post_processor(keys: TokenizerKeys, add_bos: bool) -> processors.TemplateProcessing:
    """Templates are parsed from text, so they call the tokens by their role and not by their spelling."""
    roles = {}
    for role, default in (("bos", add_bos), ("eos", False)):
        if keys.optional(f"add_{role}_token", bool, default):
            if (token_id := keys.token_id(f"{role}_token_id")) is None:
                keys.refuse(f"{role}_token_id", "is missing, though that token is to be added to every text")
            roles[role] = {"id": role, "ids": [token_id], "tokens": [keys.tokens[token_id]]}
    single = [part for part in ("bos", "$A", "eos") if part == "$A" or part in roles]
    pair = single + [f"{part.replace('$A', '$B')}:1" for part in single]
    return processors.TemplateProcessing(single=single, pair=pair, special_tokens=list(roles.values()))
