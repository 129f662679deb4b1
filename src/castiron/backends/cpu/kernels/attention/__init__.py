"""Causal attention with no score matrix: over the paged cache, and within packed samples in both directions."""
