"""float32 arithmetic on the bits, because XLA flushes subnormals on some devices."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._spec.formats import BF16, F32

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


def divide(x: jax.Array | float, y: jax.Array | float, *, round_up: bool = False) -> jax.Array:
    """IEEE division, to nearest or away from zero, wherever all three numbers are normal.

    XLA's own is up to two units off on a GPU. Its remainder, in integers, says by how many.
    """
    # Without the barriers, XLA would multiply by the reciprocal of a constant or broadcast divisor.
    x, y = lax.optimization_barrier(jnp.broadcast_arrays(jnp.float32(x), jnp.float32(y)))
    return corrected(lax.optimization_barrier(lax.div(x, y)), x, y, round_up)


@functools.partial(jax.jit, static_argnums=3)
def corrected(rough: jax.Array, x: jax.Array, y: jax.Array, round_up: bool) -> jax.Array:
    """`x / y`, from a quotient that is a few units off."""
    bits = to_bits(x), to_bits(y), to_bits(rough)
    top, bottom, guess = ((b & MANTISSA).astype(jnp.int32) + (1 << 23) for b in bits)
    exponents = list(map(exponent_of, bits))
    is_below = (top < bottom).astype(jnp.int32)
    exponent = exponents[0] - exponents[1] + 127 - is_below
    # The guess may lie just across a power of two.
    guess = jnp.where(exponents[2] < exponent, guess >> 1, guess << (exponents[2] - exponent))
    remainder = (top << (23 + is_below)) - guess * bottom  # Both wrap around, but this is small.
    # No quotient lies halfway between two floats.
    digits = guess + (remainder + (bottom - 1 if round_up else bottom >> 1)) // bottom
    exact = (((exponent - 1) << 23) + digits).astype(jnp.uint32) | bits[2] & SIGN
    is_normal = functools.reduce(
        operator.and_, ((e > 0) & (e < 255) for e in (*exponents, exponent))
    )
    return from_bits(jnp.where(is_normal, exact, bits[2]))
