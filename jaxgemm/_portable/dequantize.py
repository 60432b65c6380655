"""Block-scaled -> dense."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks, repeated
from jaxgemm._portable.float_bits import E8M0_NAN, NAN, from_bits, times_power_of_two, to_bits
from jaxgemm._spec.formats import E8M0_CODES, F32


def dequantize(blocks: Blocks, dtype: np.dtype) -> jax.Array:
    blocks = blocks.plain().with_row_scales()
    scales = repeated(blocks.scales, blocks.format, blocks.shape)
    # Without the barrier, XLA may drop a rounding to the narrow type that comes just before.
    values = lax.optimization_barrier(blocks.values).astype(F32)
    if blocks.zero_points is not None:
        values -= repeated(blocks.zero_points, blocks.format, blocks.shape).astype(F32)
    if scales.dtype == E8M0_CODES:
        dense = _times_e8m0(values, scales)
    else:
        dense = values * scales.astype(F32)
    if blocks.tensor_scale is not None:
        # And without this one, it may multiply the two scales first, which rounds differently.
        dense = lax.optimization_barrier(dense) * blocks.broadcastable_tensor_scale()
    return dense.astype(dtype)


def scales_as_float32(scales: jax.Array) -> jax.Array:
    if scales.dtype == E8M0_CODES:
        return _times_e8m0(jnp.ones(scales.shape, F32), scales)
    return scales.astype(F32)


def _times_e8m0(values: jax.Array, codes: jax.Array) -> jax.Array:
    scaled = times_power_of_two(to_bits(values), codes.astype(jnp.int32) - 127)
    return from_bits(jnp.where(codes == E8M0_NAN, NAN, scaled))
