"""A run's output folder: a model or an adapter as Hugging Face reads it, and what resuming needs.

A save writes a new state file, and then replaces the weights, whose header names that file. That one rename is the
commit: whenever the save stops, the weights and their state agree.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from castiron.checkpoints import ADAPTER_CONFIG, ADAPTER_FILE, SINGLE_FILE, read_json, read_metadata
from castiron.checkpoints.writing import DRAFT_SUFFIX, PendingTensor, write_bytes, write_json, write_tensors
from castiron.errors import CastironError
from castiron.runtime.files import Location
from castiron.train.blueprint import TrainingBlueprint, module_name

FORMAT_VERSION = 1
_TEXT_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    *("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
)
_MODEL_FILES = (SINGLE_FILE, "config.json", "generation_config.json", ADAPTER_CONFIG, ADAPTER_FILE, *_TEXT_FILES)


@dataclass(frozen=True)
class Saved:
    state: Path
    record: dict[str, Any]


class RunFolder:
    def __init__(self, path: Location) -> None:
        self.path = Path(path).expanduser()
        self._training = self.path / "training"

    def owner(self) -> str | None:
        """The id of the run that writes here."""
        return read_json(self._training / "run.json").get("run") if (self._training / "run.json").exists() else None

    def check(self, run: str | None, blueprint: TrainingBlueprint, overwrite: bool) -> None:
        """Refuse a folder that holds other work."""
        if self.path.exists() and not self.path.is_dir():
            raise CastironError(f"{self.path} is a file. Give a folder for the output.")
        if not self.path.exists() or (run and self.owner() == run):
            return
        if self.path.samefile(blueprint.files.folder):
            raise CastironError(
                f"{self.path} holds the model that is being trained. Give another folder for the output."
            )
        occupied = any(not each.is_dir() and not each.name.endswith(DRAFT_SUFFIX) for each in self.path.rglob("*"))
        if occupied and not overwrite:
            raise CastironError(f"{self.path} holds other work. Give another folder, resume that run, or overwrite it.")

    def claim(self, run: str, blueprint: TrainingBlueprint, overwrite: bool) -> None:
        self.check(run, blueprint, overwrite)
        write_json(self._training / "run.json", {"run": run})

    def saved(self) -> Saved | None:
        """The last checkpoint of the run that owns the folder."""
        for weights in (self.path / ADAPTER_FILE, self.path / SINGLE_FILE):
            name = read_metadata(weights).get("castiron_state") if weights.exists() else None
            if name:
                state = self._training / Path(name).name
                record = json.loads(read_metadata(state)["castiron"])
                if record["version"] > FORMAT_VERSION:
                    raise CastironError(
                        f"{self.path} has format {record['version']}, from a newer Castiron. Upgrade it."
                    )
                if record["run"] == self.owner():
                    return Saved(state, record)
        return None

    def save(
        self,
        blueprint: TrainingBlueprint,
        weights: Mapping[str, PendingTensor],
        state: Mapping[str, PendingTensor],
        record: Mapping[str, Any],
    ) -> None:
        name = f"state-{record['steps']}-{os.urandom(4).hex()}.safetensors"
        small_files, target = _small_files(blueprint), ADAPTER_FILE if blueprint.config.lora else SINGLE_FILE
        write_tensors(self._training / name, state, {"castiron": json.dumps({"version": FORMAT_VERSION, **record})})
        try:
            for file, content in small_files.items():
                write_bytes(self.path / file, content)
            write_tensors(self.path / target, weights, {"format": "pt", "castiron_state": name})
        except CastironError:
            if not (self.path / target).exists() or read_metadata(self.path / target).get("castiron_state") != name:
                (self._training / name).unlink()  # The disk may be full.
            raise
        # What an overwritten run left would be taken for a part of this one.
        stale = [self.path / file for file in _MODEL_FILES if file != target and file not in small_files]
        for path in (*stale, *(each for each in self._training.glob("state-*") if each.name != name)):
            path.unlink(missing_ok=True)


def _small_files(blueprint: TrainingBlueprint) -> dict[str, bytes]:
    files, config = blueprint.files, blueprint.config
    copied = [files.text_folder / name for name in _TEXT_FILES]
    if config.lora:
        settings = {ADAPTER_CONFIG: _adapter_settings(blueprint)}
    else:
        kept = {key: value for key, value in files.settings.values.items() if key != "transformers.js_config"}
        types = dict.fromkeys({"dtype"} | ({"torch_dtype"} & kept.keys()), "float32")
        settings = {"config.json": kept | types | {"tie_word_embeddings": config.tied_head}}
        copied.append(files.folder / "generation_config.json")
    contents = {path.name: path.read_bytes() for path in copied if path.exists()}
    return contents | {name: json.dumps(each, indent=2, sort_keys=True).encode() for name, each in settings.items()}


def _adapter_settings(blueprint: TrainingBlueprint) -> dict[str, Any]:
    files, lora = blueprint.files, blueprint.config.lora
    assert lora
    is_local = os.path.isdir(os.path.expanduser(files.source))
    fresh = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": blueprint.options.lora_alpha or 2 * lora.rank,
        "target_modules": sorted({module_name(blueprint.naming, spec) for spec in blueprint.trained}),
        "fan_in_fan_out": files.family.naming.sources["wq"].transposed,
    }
    return dict(files.adapter.settings.values if files.adapter else fresh) | {
        "base_model_name_or_path": str(files.folder.resolve()) if is_local else files.source,
        "lora_dropout": blueprint.config.dropout.lora,
    }
