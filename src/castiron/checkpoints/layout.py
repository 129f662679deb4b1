"""Which files of a folder or repository hold the weights."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from castiron.checkpoints.gguf_file import SPLIT_NAME, split_names
from castiron.checkpoints.json_file import read_json
from castiron.errors import CastironError

# Where both exist the single file wins, as in transformers.
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
PICKLE_ENDINGS = (".bin", ".pt", ".pth", ".ckpt")

_TAG = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d|B?FP?(16|32)|MXFP4)(?![a-z0-9])[^/]*$", re.IGNORECASE)


def has_weights(path: Path) -> bool:
    """Any file counts, as GGUF."""
    return path.is_file() or (path / SINGLE_FILE).is_file() or (path / INDEX_FILE).is_file() or bool(gguf_in(path))


def gguf_in(folder: Path) -> list[str]:
    """The GGUF models that a folder stands for."""
    try:
        names = [name for name in os.listdir(folder) if (folder / name).is_file()]
    except OSError:
        return []
    return gguf_models(names) if means_gguf(names) else []


def means_gguf(files: Collection[str]) -> bool:
    """Whether a folder or a repository with these files has GGUF, and neither safetensors weights nor an adapter."""
    return not any(name in files for name in (SINGLE_FILE, INDEX_FILE, ADAPTER_CONFIG)) and bool(gguf_models(files))


def gguf_models(files: Collection[str]) -> list[str]:
    """Each model's file, or its first part. Image encoders and importance matrices are GGUF too, but no models."""

    def is_model(name: str) -> bool:
        own = name.rpartition("/")[2].lower()
        is_matrix = "imatrix" in own and not _TAG.search(own)  # A model that was made with one may say so.
        return own.endswith(".gguf") and not own.startswith(".") and "mmproj" not in own and not is_matrix

    return sorted({split_names(name)[0] for name in files if is_model(name)})


def tag_of(model: str) -> str:
    """What tells a file from its siblings, such as Q4_K_M or UD-Q4_K_XL. Failing that, its name."""
    found = _TAG.search(_stem(model))
    return found[0] if found else model


def tagged(models: list[str], tag: str) -> list[str]:
    """The models that a tag or a file name could mean, which is one unless it is unknown or ambiguous."""
    name = split_names(tag)[0].lower()
    if named := [model for model in models if model.lower() == name]:
        return named
    if named := [model for model in models if model.lower().endswith(f"/{name}")]:
        return named
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    words = {model: set(re.split(r"[-./]", _stem(model).lower())) for model in models if word.search(_stem(model))}
    plain = [model for model, own in words.items() if not any(other < own for other in words.values())]
    # Some repositories have the same model both whole and split.
    whole = {_stem(model) for model in plain if not SPLIT_NAME.fullmatch(model)}
    return [model for model in plain if not (SPLIT_NAME.fullmatch(model) and _stem(model) in whole)]


def _stem(model: str) -> str:
    return found[1] if (found := SPLIT_NAME.fullmatch(model)) else model[: -len(".gguf")]


def read_index(folder: Path) -> dict[str, list[str]]:
    """The names of the tensors that the index places in each shard."""
    path = folder / INDEX_FILE
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CastironError(f'{path} has no "weight_map" from tensors to files. Download it again.')
    shards: dict[str, list[str]] = {}
    for tensor, shard in weight_map.items():
        shards.setdefault(str(shard), []).append(tensor)
    for shard in shards:
        # Judged by spelling, since the hub's cache is made of links. Windows rules cover both kinds of slash.
        spelled = PureWindowsPath(shard)
        if spelled.anchor or ".." in spelled.parts:
            raise CastironError(f"{path} names the shard {shard!r}, outside the model's folder. Mend the index.")
    return shards


def refuse_other_formats(model: str | Path, files: Collection[str]) -> None:
    """Explain why a model with no safetensors weights cannot be used, if its files show another format."""
    if any(name.endswith(PICKLE_ENDINGS) for name in files):
        raise CastironError(
            f"{model} has only pickle weights, which can run code and are never loaded. "
            f"Convert them to {SINGLE_FILE}, for example with save_pretrained in transformers."
        )


def no_weights(model: str | Path) -> CastironError:
    return CastironError(f"{model} has neither {SINGLE_FILE} nor {INDEX_FILE} nor a GGUF model. Use one with weights.")
