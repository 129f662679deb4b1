"""Guessing the next tokens, so that one pass over the weights can draw several.

A draw depends only on the logits, the seed and the position. The token drawn after a guess that came true is
therefore the very one that plain decoding would give, and no guess can change an answer.
"""

from castiron.generate.speculation.draft_model import DraftModel
from castiron.generate.speculation.speculator import Speculator

__all__ = ["DraftModel", "Speculator"]
