"""Causal conv1d as models use it, beside the other packages that have it."""
