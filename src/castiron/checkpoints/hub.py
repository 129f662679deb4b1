"""From what the user calls a model to a folder that holds it."""

import os
import re
from pathlib import Path

from castiron.checkpoints.layout import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    has_weights,
    no_weights,
    read_index,
    refuse_other_formats,
)
from castiron.checkpoints.snapshot import Snapshot
from castiron.errors import CastironError

# The essential files are fetched last, so an interrupted download never passes for a usable one.
_OPTIONAL_FILES = ("generation_config.json", "special_tokens_map.json", "chat_template.jinja")
_ESSENTIAL_FILES = ("tokenizer_config.json", "tokenizer.json", "config.json")
_SMALL_FILES = _OPTIONAL_FILES + _ESSENTIAL_FILES

_REPO_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate(source: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """The folder of a model, given a local folder or a hub id. Whatever the cache lacks is downloaded.

    With `weights=False` only the config and the tokenizer are fetched, or an adapter.
    """
    if not isinstance(source, str | os.PathLike):
        raise CastironError(f"A model is a folder or a hub id such as owner/name, not {source!r:.40}.")
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        folder = Path(path)
        if weights and not has_weights(folder):
            refuse_other_formats(folder, os.listdir(folder))
        return folder
    if os.path.exists(path):
        if path.lower().endswith(".gguf"):
            refuse_other_formats(path, [path])
        raise CastironError(f"{path} is a file. Give the model's folder, the one that holds config.json.")
    if not isinstance(source, str) or not _REPO_ID.fullmatch(source):
        raise CastironError(f"There is no folder {path!r}. Give a model's folder, or a hub id such as owner/name.")
    return _locate_on_hub(source, weights)


def weights_at_hand(source: str | os.PathLike[str]) -> bool:
    """Whether a source that `locate` accepts has its weights on this machine already."""
    folder = Path(os.path.expanduser(source))
    if folder.is_dir():
        return has_weights(folder)
    cached = Snapshot.of_main_branch(str(source))
    return cached is not None and cached.has_all_weights()


def _locate_on_hub(repo_id: str, weights: bool) -> Path:
    cached = Snapshot.of_main_branch(repo_id)
    if cached and _is_whole(cached, weights):
        return cached.folder
    try:
        return _download(repo_id, weights)
    except CastironError:
        raise
    except Exception as error:  # The HTTP client's errors share no base with the library's, and vary by version.
        cached = Snapshot.of_main_branch(repo_id)
        if cached and _is_whole(cached, weights, presume_absent=_OPTIONAL_FILES):
            return cached.folder
        raise _explain(repo_id, error) from error


def _is_whole(snapshot: Snapshot, weights: bool, presume_absent: tuple[str, ...] = ()) -> bool:
    """Whether nothing is left to fetch. A file that the cache knows nothing of is wanted, unless presumed absent."""

    def is_wanted(name: str) -> bool:
        exists = snapshot.exists_upstream(name)
        return name not in presume_absent if exists is None else exists

    if any(is_wanted(name) for name in _SMALL_FILES if not snapshot.has(name)):
        return False
    if snapshot.has(ADAPTER_CONFIG) and not weights:
        return snapshot.has(ADAPTER_FILE)
    return snapshot.has("config.json") and (not weights or snapshot.has_all_weights())


def _download(repo_id: str, weights: bool) -> Path:
    from huggingface_hub import constants, hf_hub_download, model_info

    listing = model_info(repo_id, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    files = {file.rfilename for file in listing.siblings or ()}
    adapter = [ADAPTER_FILE, ADAPTER_CONFIG] if {ADAPTER_FILE, ADAPTER_CONFIG} <= files else []
    if not files & {SINGLE_FILE, INDEX_FILE} and (weights or ("config.json" not in files and not adapter)):
        refuse_other_formats(repo_id, files)
        raise no_weights(repo_id)
    if "config.json" not in files and not adapter:
        raise CastironError(f"{repo_id} has no config.json. Use a model in the transformers format.")

    for name in (*adapter, *_SMALL_FILES):
        if name in files:
            folder = Path(hf_hub_download(repo_id, name)).parent
    Snapshot(folder).mark_absent(set(_SMALL_FILES) - files)

    commit = folder.name  # The weights must be the config's, even if the branch moves meanwhile.
    if weights and SINGLE_FILE in files:
        hf_hub_download(repo_id, SINGLE_FILE, revision=commit)
    elif weights:
        hf_hub_download(repo_id, INDEX_FILE, revision=commit)
        shards = read_index(folder)
        if missing := shards.keys() - files:
            raise CastironError(f"{repo_id} lacks the shard {min(missing)}, which its index names. Use another copy.")
        for shard in shards:
            hf_hub_download(repo_id, shard, revision=commit)
    return folder


def _explain(repo_id: str, error: Exception) -> CastironError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return CastironError(
            f"{repo_id} is gated. Ask for access at https://huggingface.co/{repo_id}, then run `hf auth login`."
        )
    if isinstance(error, errors.HFValidationError) or (
        isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)
    ):
        return CastironError(
            f"{repo_id} is neither a folder nor a model that the hub will serve. "
            "Check the spelling; if the model is private, run `hf auth login`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return CastironError(f"{repo_id} is not fully cached and HF_HUB_OFFLINE is set. Unset it to download.")
    cause = str(error).partition("\n")[0] or type(error).__name__
    return CastironError(
        f"{repo_id} is not fully cached and the download failed ({cause}). "
        "Check the network and the cache's disk, or give a local folder."
    )
