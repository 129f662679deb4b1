"""Castiron, a transformer compiler."""
