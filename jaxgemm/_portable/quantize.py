"""Dense -> block-scaled. csrc/quantize/scale_rules.cuh follows the same rules to the bit."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._blocks import Blocks
from jaxgemm._formats import E4M3, E8M0_CODES, F32, Format
from jaxgemm._portable.float_bits import (
    E8M0_NAN,
    INFINITY,
    MAGNITUDE,
    MANTISSA,
    divide,
    exponent_of,
    from_bits,
    times_power_of_two,
    to_bits,
)
from jaxgemm._resize import cropped, resized

# Each rule takes the bits of the elements and of the blocks' largest magnitudes, and a function
# that repeats something of a block for its elements. It returns the scaled elements and the scales.
Spread = Callable[[jax.Array], jax.Array]


def quantize(
    x: jax.Array, *, format: Format, rounding: str, transposed: bool, amax: jax.Array | None = None
) -> Blocks:
    """`amax` stands in for `finite_amax(x)`, when `x` is only a part of each matrix."""
    x = x.mT if transposed else x
    bits = to_bits(x)
    block_amax = _block_max(bits & MAGNITUDE, format)

    def spread(of_block: jax.Array) -> jax.Array:
        repeated = of_block.repeat(format.block_rows, axis=-2).repeat(format.block_cols, axis=-1)
        return cropped(repeated, x.shape)

    tensor_scale = None
    if format.is_mx:
        scaled, scales = _mx(bits, block_amax, spread, format, rounding == "up")
    elif format.is_block_fp8 and rounding == "exact_up":
        scaled, scales = _exact_block_fp8(bits, block_amax, spread)
    elif format.is_block_fp8:
        scaled, scales = _block_fp8(bits, block_amax, spread, rounding == "up")
    else:
        tensor_scale = _nvfp4_tensor_scale(finite_amax(x) if amax is None else amax)
        scaled, scales = _nvfp4(bits, block_amax, spread, tensor_scale[..., None, None])
    values = _saturate(jnp.where(spread(block_amax < INFINITY), scaled, 0), format.element)
    return Blocks(values, scales, tensor_scale, format)


def quantize_both(x: jax.Array, *, format: Format, rounding: str) -> tuple[Blocks, Blocks]:
    """The blocks of `x` and of `x.mT`."""
    blocks = quantize(x, format=format, rounding=rounding, transposed=False)
    if format.block_rows == format.block_cols:
        return blocks, jax.tree.map(jnp.matrix_transpose, blocks)
    return blocks, quantize(x, format=format, rounding=rounding, transposed=True)


def finite_amax(x: jax.Array) -> jax.Array:
    """Each matrix's largest finite magnitude, so that NaN and Inf spoil only their own blocks."""
    magnitudes = to_bits(x) & MAGNITUDE
    return from_bits(jnp.where(magnitudes < INFINITY, magnitudes, 0).max((-2, -1), initial=0))


def _block_max(magnitudes: jax.Array, format: Format) -> jax.Array:
    *batch, rows, cols = magnitudes.shape
    down, across = format.scales_shape((rows, cols))
    padded = resized(magnitudes, (*batch, down * format.block_rows, across * format.block_cols))
    return padded.reshape(*batch, down, format.block_rows, across, format.block_cols).max((-3, -1))


def _saturate(x: jax.Array, dtype: np.dtype) -> jax.Array:
    largest = float(jnp.finfo(dtype).max)
    # The barrier keeps XLA from dropping this rounding when a conversion back follows.
    return lax.optimization_barrier(jnp.clip(x, -largest, largest).astype(dtype))


def _scale_code(amax: jax.Array, element: np.dtype, round_up: bool) -> jax.Array:
    """The biased exponent of a block's power-of-two scale, before any clamp."""
    largest = np.float32(jnp.finfo(element).max).view(np.uint32)
    code = exponent_of(amax) - int(largest >> 23) + 127
    if round_up:
        code += ((amax & MANTISSA) > (largest & MANTISSA)).astype(code.dtype)
    return code


def _mx(
    bits: jax.Array, amax: jax.Array, spread: Spread, format: Format, round_up: bool
) -> tuple[jax.Array, jax.Array]:
    code = jnp.maximum(_scale_code(amax, format.element, round_up), 0)
    scaled = from_bits(times_power_of_two(bits, spread(127 - code)))
    return scaled, jnp.where(amax < INFINITY, code, E8M0_NAN).astype(E8M0_CODES)


def _block_fp8(
    bits: jax.Array, amax: jax.Array, spread: Spread, round_up: bool
) -> tuple[jax.Array, jax.Array]:
    least_amax = 1e-4  # DeepSeek's.
    scales = divide(jnp.maximum(from_bits(amax), least_amax), 448)
    if round_up:
        scales = from_bits((to_bits(scales) + MANTISSA) & ~MANTISSA)
    scaled = from_bits(bits) * spread(divide(1, scales))
    return scaled, jnp.where(amax < INFINITY, scales, jnp.nan)


def _exact_block_fp8(
    bits: jax.Array, amax: jax.Array, spread: Spread
) -> tuple[jax.Array, jax.Array]:
    """Training's rule: MX's "up" with normal float32 scales. A least amax would crush gradients."""
    code = jnp.maximum(_scale_code(amax, E4M3, round_up=True), 1)
    scaled = from_bits(times_power_of_two(bits, spread(127 - code)))
    return scaled, jnp.where(amax < INFINITY, from_bits(code.astype(jnp.uint32) << 23), jnp.nan)


def _nvfp4_tensor_scale(amax: jax.Array) -> jax.Array:
    # The floor keeps every divisor normal, and large enough to round subnormal inputs to zero.
    return jnp.where(to_bits(amax) == 0, 1, jnp.maximum(divide(amax, 448 * 6), 2.0**-114))


def _nvfp4(
    bits: jax.Array, amax: jax.Array, spread: Spread, tensor_scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    wanted = jnp.maximum(divide(from_bits(amax), 6 * tensor_scale), 2.0**-9)
    scales = _saturate(jnp.where(amax < INFINITY, jnp.where(amax == 0, 1, wanted), jnp.nan), E4M3)
    # -0 becomes +0, as ModelOpt has it.
    x = from_bits(jnp.where(bits & MAGNITUDE == 0, 0, bits))
    return divide(x, spread(scales.astype(F32) * tensor_scale)), scales
