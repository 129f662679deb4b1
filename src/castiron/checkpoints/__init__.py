"""Finding a model's files and reading them."""

from castiron.checkpoints.gguf_file import GgufFile, read_gguf
from castiron.checkpoints.hub import locate, weights_at_hand
from castiron.checkpoints.json_file import read_json
from castiron.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_FILE, SINGLE_FILE, has_weights, refuse_other_formats
from castiron.checkpoints.safetensors import read_file, read_metadata, read_tensors
from castiron.checkpoints.tensor import StoredTensor

__all__ = [
    "ADAPTER_CONFIG",
    "ADAPTER_FILE",
    "SINGLE_FILE",
    "GgufFile",
    "StoredTensor",
    "has_weights",
    "locate",
    "read_file",
    "read_gguf",
    "read_json",
    "read_metadata",
    "read_tensors",
    "refuse_other_formats",
    "weights_at_hand",
]
