"""Castiron measured beside its peers. Run each from the repository root, as `python -m benchmarks.NAME`."""
