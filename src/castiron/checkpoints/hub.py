"""From what the user calls a model to the folder or the GGUF file that holds it."""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from castiron.checkpoints.gguf_file import split_names
from castiron.checkpoints.layout import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    INDEX_FILE,
    PICKLE_ENDINGS,
    SINGLE_FILE,
    gguf_in,
    gguf_models,
    has_weights,
    means_gguf,
    no_weights,
    read_index,
    refuse_other_formats,
    tag_of,
    tagged,
)
from castiron.checkpoints.snapshot import Snapshot
from castiron.errors import CastironError

# The essential files are fetched last, so an interrupted download never passes for a usable one.
_OPTIONAL_FILES = ("generation_config.json", "special_tokens_map.json", "chat_template.jinja")
_ESSENTIAL_FILES = ("tokenizer_config.json", "tokenizer.json", "config.json")
_SMALL_FILES = _OPTIONAL_FILES + _ESSENTIAL_FILES

_HUB_NAME = re.compile(r"(?![^:]*(--|\.\.))(\w[\w.-]*/)?\w[\w.-]*(:.+)?", re.ASCII)


def locate(source: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """A model's folder or GGUF file, given a path, owner/name or owner/name:TAG. What the cache lacks is downloaded.

    With `weights=False` only the config and the tokenizer are fetched, or an adapter. A GGUF file is all of them.
    """
    if not isinstance(source, str | os.PathLike):
        raise CastironError(f"A model is a folder, a GGUF file or a hub id such as owner/name, not {source!r:.40}.")
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        return _locate_in_folder(Path(path), weights)
    if os.path.exists(path):
        return _checked_file(Path(path))
    # Some repositories are named like a file, but their owner is then no folder here.
    means_file = path.lower().endswith(".gguf") and ":" not in path and Path(path).parent.is_dir()
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or means_file:
        raise CastironError(
            f"There is no folder or file {path!r}. Give a model's folder, a GGUF file, or a hub id such as owner/name."
        )
    return _locate_on_hub(source, weights)


def weights_at_hand(source: str | os.PathLike[str]) -> bool:
    """Whether a source that `locate` accepts has its weights on this machine already."""
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return has_weights(path)
    repo_id, _, tag = str(source).partition(":")
    cached = Snapshot.of_main_branch(repo_id)
    if cached is None:
        return False
    return (not tag and cached.has_all_weights()) or _cached_gguf(cached, tag, guess=True) is not None


def _locate_in_folder(folder: Path, weights: bool) -> Path:
    if len(models := gguf_in(folder)) > 1:
        raise CastironError(f"{folder} holds several GGUF models. Give the path of one: {', '.join(models)}.")
    if models:
        return folder / models[0]
    if weights and not has_weights(folder):
        refuse_other_formats(folder, os.listdir(folder))
    return folder


def _checked_file(path: Path) -> Path:
    if not path.is_file():
        raise CastironError(f"{path} is not a regular file. Give a model's folder or a GGUF file.")
    if path.suffix.lower() in (".safetensors", ".json", *PICKLE_ENDINGS) and not _starts_as_gguf(path):
        refuse_other_formats(path, [path.name.lower()])
        raise CastironError(f"{path} is a file, and not GGUF. Give the model's folder, the one that holds config.json.")
    return path


def _starts_as_gguf(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _locate_on_hub(source: str, weights: bool) -> Path:
    repo_id, _, tag = source.partition(":")
    if found := _cached(repo_id, tag, weights, guess=False):
        return found
    try:
        return _download(repo_id, tag, weights)
    except CastironError:
        raise
    except Exception as error:  # The HTTP client's errors share no base with the library's, and vary by version.
        if found := _cached(repo_id, tag, weights, guess=True):
            return found
        raise _explain(repo_id, error) from error


def _cached(repo_id: str, tag: str, weights: bool, guess: bool) -> Path | None:
    """With `guess`, what only the hub could tell is presumed."""
    if not (snapshot := Snapshot.of_main_branch(repo_id)):
        return None
    if tag or means_gguf(snapshot.known_files()):
        return _cached_gguf(snapshot, tag, guess)
    return snapshot.folder if _is_whole(snapshot, weights, presume_absent=_OPTIONAL_FILES if guess else ()) else None


def _cached_gguf(snapshot: Snapshot, tag: str, guess: bool) -> Path | None:
    models = _candidates(snapshot.known_files(), tag)
    if len(models) != 1 or not snapshot.has_all_parts(models[0]):
        return None
    # Another program may have cached a variant, or one file of many.
    is_exact = tag.lower() == tag_of(models[0]).lower() or tag.lower().endswith(".gguf")
    return snapshot.folder / models[0] if guess or is_exact or snapshot.listing() else None


def _candidates(files: Collection[str], tag: str) -> list[str]:
    if tag:
        return tagged(gguf_models(files), tag)
    return gguf_models(files) if means_gguf(files) else []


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


def _download(repo_id: str, tag: str, weights: bool) -> Path:
    from huggingface_hub import constants, hf_hub_download, model_info

    listing = model_info(repo_id, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    files = {file.rfilename for file in listing.siblings or ()}
    if tag or means_gguf(files):
        return _download_gguf(repo_id, files, _choose_gguf(repo_id, files, tag))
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


def _choose_gguf(repo_id: str, files: Collection[str], tag: str) -> str:
    if len(candidates := _candidates(files, tag)) == 1:
        return candidates[0]
    if not (models := gguf_models(files)):
        raise CastironError(f"{repo_id} has no GGUF model. Leave out :{tag}, or name a repository that has one.")
    choices = [tag_of(each) if tagged(models, tag_of(each)) == [each] else each for each in candidates or models]
    fault = ("several GGUF models" if candidates else "no GGUF model") + (f" tagged {tag}" if tag else "")
    raise CastironError(f"{repo_id} has {fault}. Write {repo_id}:TAG with one of {', '.join(choices)}.")


def _download_gguf(repo_id: str, files: Collection[str], model: str) -> Path:
    from huggingface_hub import hf_hub_download

    first, *others = parts = split_names(model)
    if missing := [part for part in parts if part not in files]:
        raise CastironError(f"{repo_id} lacks the part {missing[0]}. Use another tag or another copy.")
    path = Path(hf_hub_download(repo_id, first))
    snapshot = Snapshot(path.parents[first.count("/")])
    snapshot.keep_listing(files)
    for part in others:  # From the first part's commit, even if the branch moves meanwhile.
        hf_hub_download(repo_id, part, revision=snapshot.folder.name)
    return path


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
