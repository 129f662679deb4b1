"""The small files that make trained weights a model or an adapter, as Hugging Face reads them."""

import json
from typing import Any

from castiron.checkpoints import ADAPTER_CONFIG
from castiron.runtime.files import lasting_name
from castiron.text import TEXT_FILE_NAMES, text_files
from castiron.train.blueprint import TrainingBlueprint, module_name

COMPANION_NAMES = ("config.json", "generation_config.json", ADAPTER_CONFIG, *TEXT_FILE_NAMES)


def companions(blueprint: TrainingBlueprint) -> dict[str, bytes]:
    files, config = blueprint.files, blueprint.config
    contents = text_files(files.text_folder)
    if config.lora:
        settings = {ADAPTER_CONFIG: _adapter_settings(blueprint)}
    else:
        kept = {key: value for key, value in files.settings.values.items() if key != "transformers.js_config"}
        types = dict.fromkeys({"dtype"} | ({"torch_dtype"} & kept.keys()), "float32")
        settings = {"config.json": kept | types | {"tie_word_embeddings": config.tied_head}}
        if files.generation_settings is not files.settings:
            settings["generation_config.json"] = dict(files.generation_settings.values)
    return contents | {name: json.dumps(each, indent=2, sort_keys=True).encode() for name, each in settings.items()}


def _adapter_settings(blueprint: TrainingBlueprint) -> dict[str, Any]:
    files, lora = blueprint.files, blueprint.config.lora
    assert lora
    modules = sorted({module_name(blueprint.naming, spec) for spec in blueprint.trained})
    fresh = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": blueprint.options.lora_alpha or 2 * lora.rank,
        "target_modules": f".*{files.family.within}.*({'|'.join(modules)})" if files.family.within else modules,
        "fan_in_fan_out": files.family.naming.sources["wq"].transposed,
    }
    return dict(files.adapter.settings.values if files.adapter else fresh) | {
        "base_model_name_or_path": lasting_name(files.source),
        "lora_dropout": blueprint.config.dropout.lora,
    }
