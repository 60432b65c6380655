"""The primitives on one CUDA device: layouts, kernel choice and the custom calls."""
