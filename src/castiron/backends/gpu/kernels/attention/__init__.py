"""Attention over the paged cache, and within packed samples in both directions."""
