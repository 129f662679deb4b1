"""Which files of a folder or repository hold the weights."""

from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from castiron.checkpoints.json_file import read_json
from castiron.errors import CastironError

# Where both exist the single file wins, as in transformers.
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"


def has_weights(folder: Path) -> bool:
    return (folder / SINGLE_FILE).is_file() or (folder / INDEX_FILE).is_file()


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
    if any(name.lower().endswith(".gguf") for name in files):
        raise CastironError(f"{model}: GGUF is not supported. Use the safetensors model that it was made from.")
    if any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in files):
        raise CastironError(
            f"{model} has only pickle weights, which can run code and are never loaded. "
            f"Convert them to {SINGLE_FILE}, for example with save_pretrained in transformers."
        )


def no_weights(model: str | Path) -> CastironError:
    return CastironError(f"{model} has neither {SINGLE_FILE} nor {INDEX_FILE}. Use a model that has its weights.")
