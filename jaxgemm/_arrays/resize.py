"""Padding and cropping that also take the symbolic sizes of `jax.export`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgemm._spec.formats import E2M1, E4M3, I4


def resized(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """`x` with the end of each axis padded with zeros, or cut off, to fit `shape`."""
    if x.dtype in (E2M1, I4):  # XLA's GPU compiler aborts on a negative padding of packed values.
        wide = lax.optimization_barrier(resized(x.astype(E4M3), shape))
        return wide.astype(x.dtype)
    growth = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return lax.pad(x, np.zeros((), x.dtype), growth)


def cropped(x: Any, shape: Sequence[int]) -> Any:
    """The start of each axis. A NumPy array stays one."""
    if any(jax.export.is_symbolic_dim(size) for size in shape):
        return resized(x, shape)  # A slice would need proof that it is within bounds.
    return x[tuple(slice(size) for size in shape)]
