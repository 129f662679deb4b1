"""Fine-tuning and evaluation."""

from castiron.train.options import Schedule
from castiron.train.trainer import Trainer

__all__ = ["Schedule", "Trainer"]
