"""The JAX primitives: their types, batching and differentiation."""
