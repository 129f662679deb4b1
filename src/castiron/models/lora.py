"""LoRA for any family: two thin matrices beside each linear layer of the blocks, named as PEFT names them."""

import re

from castiron.ir.buffers import BufferSpec, Mode, Scope
from castiron.models.buffers import ADAPTER, MATRIX, RANK, has_lora
from castiron.models.config import Config, Lora
from castiron.models.family import Family
from castiron.models.naming import Naming, Source
from castiron.models.options import Options

MAX_RANK = 4096

# PEFT gains options often, so any that is set and not known to be harmless is refused.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "lora_dropout", "bias", "init_lora_weights"),
    *("base_model_name_or_path", "task_type", "auto_mapping", "peft_version", "inference_mode", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),  # The tensors tell the same.
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}


def read_lora(options: Options) -> Lora:
    """From an adapter_config.json."""
    options.choice("peft_type", {"LORA": None})
    options.forbid("bias", "none")
    for key, value in options.values.items():
        if value and key not in _UNDERSTOOD:
            options.forbid(key)
    if options.values.get("init_lora_weights") not in (None, True, False, "gaussian", "eva", "orthogonal"):
        options.refuse("init_lora_weights", "such an adapter needs a changed base model. Convert it with PEFT first")
    rank = options.size("r", 8, MAX_RANK)
    return Lora(rank, options.positive("lora_alpha", 8) / (rank**0.5 if options.flag("use_rslora", False) else rank))


def _linears(family: Family) -> list[BufferSpec]:
    return [
        spec
        for spec in family.specs
        if spec.scope is Scope.LAYER and spec.dtype == MATRIX and spec.name in family.naming.sources
    ]


def lora_specs(family: Family) -> list[BufferSpec]:
    specs, first_parts = [], dict[str, str]()
    for weight in _linears(family):

        def condition(config: Config, mode: Mode, weight: BufferSpec = weight) -> bool:
            return has_lora(config, mode) and (weight.condition is None or weight.condition(config, mode))

        thin = weight._replace(dtype=ADAPTER, optional=True, condition=condition)
        first = first_parts.setdefault(family.naming.sources[weight.name].name, weight.name)
        shared = None if first == weight.name else f"{first}_lora_a"
        specs.append(thin._replace(name=f"{weight.name}_lora_a", shape=(RANK, weight.shape[1]), alias_of=shared))
        specs.append(thin._replace(name=f"{weight.name}_lora_b", shape=(weight.shape[0], RANK)))
    return specs


def lora_naming(family: Family) -> Naming:
    sources = {}
    for weight in _linears(family):
        source = family.naming.sources[weight.name]
        module = source.name.removesuffix(".weight")
        sources[f"{weight.name}_lora_a"] = Source(f"{module}.lora_A.weight")
        sources[f"{weight.name}_lora_b"] = source._replace(name=f"{module}.lora_B.weight", transposed=False)
    naming, peft = family.naming, r"base_model\.model\."
    prefix = f"base_model.model.{naming.prefix}{family.within and family.within + '.'}"
    wrapper = f"{peft}({naming.wrapper})?({re.escape(naming.prefix)})?"
    return Naming(prefix, sources, naming.leftovers, wrapper)
