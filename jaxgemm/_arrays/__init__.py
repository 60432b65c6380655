"""The arrays that primitives and lowerings work on, and helpers for them."""
