"""The primitives in plain JAX, for every device that has no kernels."""
