"""A model as its files describe it: the config, the weights' headers and any adapter."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from castiron import checkpoints
from castiron.checkpoints import ADAPTER_CONFIG, ADAPTER_FILE, locate, read_gguf, read_json
from castiron.errors import CastironError, user_path
from castiron.formats import CONVERSIONS, WEIGHT_DTYPES
from castiron.ir.buffers import BufferSpec, Mode, instantiate
from castiron.ir.dims import fixed
from castiron.ir.dtypes import BF16, F16, F32, DType
from castiron.models import Config, Family, Options, identify, language_model
from castiron.models.buffers import ADAPTER, CACHE, MATRIX, config_sizes
from castiron.models.gguf.names import gguf_naming
from castiron.models.gguf.reading import read_sampling, read_settings
from castiron.models.lora import lora_naming, lora_specs, read_lora
from castiron.runtime.weights import Checkpoint, StoredWeight

Location = str | os.PathLike[str]  # A folder, a GGUF file or a hub id.

_TORCH_DTYPES = {"float32": F32, "bfloat16": BF16, "float16": F16}


def _settings(path: Path) -> Options:
    return Options(read_json(path), str(path))


def _base_of(adapter: Path) -> Location:
    settings = _settings(adapter / ADAPTER_CONFIG)
    base = settings.values.get("base_model_name_or_path")
    if checkpoints.has_weights(adapter) and (adapter / "config.json").exists():
        return adapter
    if not isinstance(base, str) or not base:
        settings.refuse("base_model_name_or_path", "load the base model, and give this folder as its adapter")
    return base


def lasting_name(source: Location) -> str:
    """One that means the same from any working folder."""
    path = user_path(source)
    if path.is_file():  # Its own name finds its other parts, so a link stays.
        return str(path.parent.resolve() / path.name)
    return str(path.resolve() if path.is_dir() else source)


def text_folder_of(source: Location) -> Path:
    """Where a model's or an adapter's tokenizer is."""
    folder = locate(source, weights=False)
    borrows = (folder / ADAPTER_CONFIG).exists() and not (folder / "tokenizer.json").exists()
    return locate(_base_of(folder), weights=False) if borrows else folder


@dataclass(frozen=True)
class Adapter:
    folder: Path
    settings: Options
    checkpoint: Checkpoint

    @staticmethod
    def open(folder: Path, family: Family) -> "Adapter":
        if folder.is_file():
            raise CastironError(f"{folder} is a file. Give the folder of a PEFT adapter.")
        settings = _settings(folder / ADAPTER_CONFIG)
        if not (folder / ADAPTER_FILE).exists():
            checkpoints.refuse_other_formats(folder, os.listdir(folder))
        tensors = checkpoints.read_file(folder / ADAPTER_FILE)
        return Adapter(folder, settings, Checkpoint(lora_naming(family), tensors, ADAPTER_CONFIG))


@dataclass(frozen=True)
class ModelFiles:
    source: Location  # Of the base model.
    folder: Path  # Or the GGUF file.
    settings: Options
    family: Family
    config: Config
    adapter: Adapter | None
    checkpoint: Checkpoint | None = None
    lacks_weights: bool = False  # Until `fetched`. With random weights, there is no checkpoint and no lack.

    @staticmethod
    def open(source: Location, adapter: Location | None = None, random_weights: bool = False) -> "ModelFiles":
        """Downloads none of the base model's weights."""
        folder = locate(source, weights=False)
        if (folder / ADAPTER_CONFIG).exists():
            if adapter is not None:
                raise CastironError(f"{source} is an adapter already. Give a base model with the other adapter.")
            adapter, source = folder, _base_of(folder)
            folder = locate(source, weights=False)
        if folder.is_file() and random_weights:
            raise CastironError(f"Random weights need a config.json, and {folder} has weights of its own.")
        whole = read_settings(read_gguf(folder), str(folder)) if folder.is_file() else _settings(folder / "config.json")
        family, config = identify(settings := language_model(whole))
        family = family if settings is whole else replace(family, within="language_model")
        opened = None if adapter is None else Adapter.open(locate(adapter, weights=False), family)
        if opened:
            dropout = config.dropout._replace(lora=opened.settings.rate("lora_dropout"))
            config = replace(config, lora=read_lora(opened.settings), dropout=dropout)
        files = ModelFiles(source, folder, settings, family, config, opened, lacks_weights=not random_weights)
        return (
            files.fetched() if files.lacks_weights and (files.is_gguf or checkpoints.weights_at_hand(source)) else files
        )

    def fetched(self) -> "ModelFiles":
        if self.is_gguf:
            checkpoint = Checkpoint(gguf_naming(self.family, self.config), read_gguf(self.folder).tensors, "its header")
        else:
            checkpoint = Checkpoint(self.family.naming, checkpoints.read_tensors(locate(self.source)))
        config = replace(self.config, tied_head=checkpoint.settle_head(self.config.tied_head))
        return replace(self, config=config, checkpoint=checkpoint, lacks_weights=False)

    @property
    def is_gguf(self) -> bool:
        return self.folder.is_file()

    @property
    def text_folder(self) -> Path:
        return (
            self.adapter.folder if self.adapter and (self.adapter.folder / "tokenizer.json").exists() else self.folder
        )

    @cached_property
    def generation_settings(self) -> Options:
        if self.is_gguf:
            return read_sampling(read_gguf(self.folder), str(self.folder))
        path = self.folder / "generation_config.json"
        return _settings(path) if path.exists() else self.settings

    def end_ids(self) -> list[int]:
        """Those of the config and the generation config."""
        found = []
        for settings in (self.settings, self.generation_settings):
            value = settings.values.get("eos_token_id")
            found += value if isinstance(value, list) else [] if value is None else [value]
            if not all(isinstance(each, int) for each in found):
                settings.refuse("eos_token_id", "it must be an id or a list of ids")
        return found

    def declare(self, config: Config, mode: Mode) -> tuple[list[BufferSpec], dict[str, StoredWeight]]:
        """The model's buffers, less the optional ones that its files lack, and where the weights are stored."""
        specs, stored = list[BufferSpec](), dict[str, StoredWeight]()
        parts = (
            (self.family.specs, self.checkpoint),
            (lora_specs(self.family), self.adapter.checkpoint if self.adapter else None),
        )
        for declarations, checkpoint in parts:
            made = instantiate(declarations, config, mode, config_sizes(config), config.layers)
            stored |= checkpoint.match(made) if checkpoint else {}
            specs += [
                each for each in made if not (checkpoint and each.optional) or (each.alias_of or each.name) in stored
            ]
        names = {spec.name for spec in specs}
        for name in names:
            if name.endswith(("_lora_a", "_lora_b")) and not {f"{name[:-1]}a", f"{name[:-1]}b"} <= names:
                raise CastironError(f"The adapter holds only one of the two matrices for {name[:-7]}. Save it again.")
        return specs, stored

    def typed(
        self, specs: list[BufferSpec], stored: dict[str, StoredWeight], weights: str | None
    ) -> tuple[list[BufferSpec], DType]:
        """Settle the types that were left open. Also gives the type of the cache and of an adapter."""
        if weights not in (None, *CONVERSIONS):
            raise CastironError(f"weights must be one of {', '.join(CONVERSIONS)}, not {weights!r}.")

        def matrix_type(spec: BufferSpec) -> DType:
            if weights and fixed(spec.shape[1]) % WEIGHT_DTYPES[weights].block == 0:
                # Four bits would cost the head far more accuracy than they save time.
                is_head = spec.name == "lm_head" or (self.config.tied_head and spec.name == "token_embedding")
                return WEIGHT_DTYPES["q8_0" if is_head and WEIGHT_DTYPES[weights].block > 1 else weights]
            if self.checkpoint:
                return stored[spec.alias_of or spec.name].tensor.format()
            return self.settings.choice(
                "dtype" if "dtype" in self.settings else "torch_dtype", _TORCH_DTYPES, "float32"
            )

        types = {spec.name: matrix_type(spec) for spec in specs if spec.dtype == MATRIX}
        if weights and WEIGHT_DTYPES[weights] not in types.values():
            block = WEIGHT_DTYPES[weights].block
            raise CastironError(
                f"{weights} needs rows that are a multiple of {block}, and this model has none. Try bf16."
            )
        working = F32 if set(types.values()) == {F32} and weights in (None, "f32") else BF16
        types |= {spec.name: working for spec in specs if spec.dtype in (CACHE, ADAPTER)}
        return [spec._replace(dtype=types.get(spec.name, spec.dtype)) for spec in specs], working
