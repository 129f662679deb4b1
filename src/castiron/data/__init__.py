"""Training data: from a user's file to samples, and from samples to steps."""

from castiron.data.dataset import Dataset, Sample
from castiron.data.load import load_dataset
from castiron.data.order import epoch_batches, split
from castiron.data.samples import TOO_LONG_CHOICES

__all__ = ["TOO_LONG_CHOICES", "Dataset", "Sample", "epoch_batches", "load_dataset", "split"]
