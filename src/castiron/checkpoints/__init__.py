"""Finding a model's files and reading them."""

from castiron.checkpoints.hub import locate, weights_at_hand
from castiron.checkpoints.json_file import read_json
from castiron.checkpoints.layout import has_weights
from castiron.checkpoints.safetensors import StoredTensor, read_tensors

__all__ = ["StoredTensor", "has_weights", "locate", "read_json", "read_tensors", "weights_at_hand"]
