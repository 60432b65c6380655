"""`alpha * x + y`."""

import jax
import jax.numpy as jnp


def axpy(alpha: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return (times(alpha, x) + y.astype(alpha.dtype)).astype(y.dtype)


def times(alpha: jax.Array, x: jax.Array) -> jax.Array:
    """The product in `alpha`'s dtype. Its axes are the leading ones of `x`."""
    return jnp.expand_dims(alpha, range(alpha.ndim, x.ndim)) * x.astype(alpha.dtype)
