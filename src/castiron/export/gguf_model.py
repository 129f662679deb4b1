"""Writes a model, with any adapter merged, as a GGUF file. One tensor at a time is in memory."""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import gguf
import numpy as np

from castiron import formats
from castiron.checkpoints import read_gguf
from castiron.checkpoints.writing import DRAFT_SUFFIX, add_gguf_key
from castiron.errors import CastironError, user_path
from castiron.generate.sampling import Sampling
from castiron.ir.buffers import BufferSpec, Mode
from castiron.ir.dims import concrete
from castiron.ir.dtypes import F16, F32, Array, DType
from castiron.models.buffers import MATRIX
from castiron.models.gguf.names import ROPE_FACTORS, gguf_naming
from castiron.models.gguf.reading import SAMPLING
from castiron.models.gguf.writing import Description, describe
from castiron.models.naming import Source
from castiron.runtime.files import Location, ModelFiles
from castiron.runtime.weights import StoredWeight, row_slices
from castiron.text import write_vocabulary


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    parts: list[tuple[BufferSpec, Source]]


def export_gguf(
    source: Location,
    out: Location,
    weights: str | None = None,
    adapter: Location | None = None,
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> int:
    """Gives the file's context length. `on_progress` gets how many tensors are written, and their number."""
    path = user_path(out)
    if path.is_dir() or not path.parent.is_dir():
        raise CastironError(f"Cannot write {path}. Give a file's name, in a folder that exists.")
    if path.exists() and not overwrite:
        raise CastironError(f"{path} exists. Give another name, or replace it with --overwrite.")
    files = ModelFiles.open(source, adapter).fetched()
    specs, stored = files.declare(files.config, Mode.GENERATE)
    if path.exists() and any(map(path.samefile, {files.folder, *(each.tensor.path for each in stored.values())})):
        raise CastironError(f"{path} holds the model that is being read. Give another name.")
    tensors = _tensors(files, specs, stored, weights)
    description = describe(files.family, files.config, tensors)
    factors = {ROPE_FACTORS[kind]: values for kind, values in description.factors.items()}

    draft = path.with_name(f"{path.name}.{os.getpid()}{DRAFT_SUFFIX}")
    writer = gguf.GGUFWriter(draft, files.family.architecture.name)
    _add_keys(writer, files, description, tensors)
    listed = {name: _Tensor(each.shape, F32, []) for name, each in factors.items()} | tensors
    for name, (shape, dtype, _) in listed.items():
        kind = gguf.GGMLQuantizationType[dtype.name.upper()]
        writer.add_tensor_info(name, shape, dtype.item, dtype.nbytes(math.prod(shape)), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, (name, tensor) in enumerate(listed.items(), 1):
            writer.write_tensor_data(factors[name] if name in factors else _assemble(files, stored, tensor))
            on_progress(done, len(listed))
        writer.close()
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise CastironError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        draft.unlink(missing_ok=True)
    return description.context


def _tensors(
    files: ModelFiles, specs: list[BufferSpec], stored: dict[str, StoredWeight], weights: str | None
) -> dict[str, _Tensor]:
    naming, tensors = gguf_naming(files.family, files.config), dict[str, _Tensor]()
    adapted = {spec.name.removesuffix("_lora_b") for spec in specs if spec.name.endswith("_lora_b")}
    for spec, typed in zip(specs, files.typed(specs, stored, weights)[0], strict=True):
        if spec.name in stored and (source := naming.sources.get(spec.short_name)):
            dtype = typed.dtype if spec.dtype == MATRIX else F32
            if spec.name in adapted and not weights and dtype != F32:  # Fewer bits would lose a small update.
                dtype = F16
            tensor = tensors.setdefault(naming.tensor(spec), _Tensor(source.tensor_shape(spec), dtype, []))
            tensor.parts.append((spec, source))
    return tensors


def _assemble(files: ModelFiles, stored: Mapping[str, StoredWeight], tensor: _Tensor) -> Array:
    items = np.empty((*tensor.shape[:-1], tensor.shape[-1] // tensor.dtype.block), tensor.dtype.item)
    for spec, source in tensor.parts:
        down, up = (stored.get(f"{each.name}_lora_{half}") for each, half in ((tensor.parts[0][0], "a"), (spec, "b")))
        for rows in row_slices(concrete(spec.shape, {})):
            values = stored[spec.name](rows)
            if down and up and files.config.lora:
                update = formats.decode(up(rows)) @ formats.decode(down(slice(None))) * files.config.lora.scale
                values = formats.decode(values) + update
            if source.added:
                values = formats.decode(values) + source.added
            source.select(items)[source.stored_rows(rows)] = formats.converted(values, tensor.dtype)
    return items


def _add_keys(
    writer: gguf.GGUFWriter, files: ModelFiles, description: Description, tensors: Mapping[str, _Tensor]
) -> None:
    name = read_gguf(files.folder).metadata.get("general.name") if files.is_gguf else None
    writer.add_name(name if isinstance(name, str) else "Castiron export")
    commonest = Counter(each.dtype.name.upper() for each in tensors.values() if len(each.shape) > 1).most_common(1)[0][
        0
    ]
    kinds = (f"MOSTLY_{commonest}", f"MOSTLY_{commonest}_M", "ALL_F32")
    writer.add_file_type(next(gguf.LlamaFileType[each] for each in kinds if each in gguf.LlamaFileType.__members__))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in description.keys.items():
        add_gguf_key(writer, key, value)
    if (sampling := Sampling.from_config(files.generation_settings)).temperature:
        for theirs, ours in SAMPLING.items():
            add: Callable[..., None] = writer.add_int32 if ours == "top_k" else writer.add_float32
            add(f"general.sampling.{theirs}", getattr(sampling, ours))
    write_vocabulary(writer, files.text_folder, files.config.vocab, files.end_ids())
