"""Whole layers: `mlp` and `moe`."""
