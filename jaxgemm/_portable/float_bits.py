"""float32 arithmetic on the bits, because XLA flushes subnormals on some devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._formats import BF16, F32

SIGN = np.uint32(0x80000000)
MAGNITUDE = np.uint32(0x7FFFFFFF)
MANTISSA = np.uint32(0x7FFFFF)
INFINITY = np.uint32(0x7F800000)
NAN = np.uint32(0x7FC00000)
E8M0_NAN = 255


def to_bits(x: jax.Array) -> jax.Array:
    """The bits of `x` as a float32."""
    if x.dtype == BF16:
        return lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16
    return lax.bitcast_convert_type(x.astype(F32), jnp.uint32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, F32)


def exponent_of(bits: jax.Array) -> jax.Array:
    return ((bits & MAGNITUDE) >> 23).astype(jnp.int32)


def times_power_of_two(bits: jax.Array, power: jax.Array) -> jax.Array:
    """The bits of `x * 2**power`. A subnormal result is truncated; NaN and Inf stay as they are."""
    magnitude = bits & MAGNITUDE
    # A subnormal is its bits, as an integer, times 2^-149.
    subnormal = magnitude <= MANTISSA
    normal = jnp.where(subnormal, to_bits(magnitude.astype(F32)), magnitude)
    exponent = exponent_of(normal) + power - jnp.where(subnormal, 149, 0)
    mantissa = normal & MANTISSA
    scaled = jnp.where(
        exponent > 0,
        jnp.minimum(jnp.minimum(exponent, 255).astype(jnp.uint32) << 23 | mantissa, INFINITY),
        (mantissa | np.uint32(1 << 23)) >> jnp.clip(1 - exponent, 0, 31).astype(jnp.uint32),
    )
    return jnp.where((magnitude == 0) | (magnitude >= INFINITY), bits, bits & SIGN | scaled)


def divide(x: jax.Array | float, y: jax.Array | float) -> jax.Array:
    """IEEE division. XLA would multiply by the reciprocal of a constant or broadcast divisor."""
    x, y = lax.optimization_barrier(jnp.broadcast_arrays(jnp.float32(x), jnp.float32(y)))
    return lax.optimization_barrier(lax.div(x, y))
