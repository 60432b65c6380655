"""Dense -> block-scaled. The kernels in csrc/passes/quantize follow the same rules to the bit."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks, repeated
from jaxgemm._arrays.resize import resized
from jaxgemm._portable.float_bits import (
    E8M0_NAN,
    INFINITY,
    MAGNITUDE,
    MANTISSA,
    SIGN,
    divide,
    exponent_of,
    from_bits,
    times_power_of_two,
    to_bits,
)
from jaxgemm._spec.formats import BF16, E4M3, E8M0_CODES, F16, F32, Format, Rule

# Each rule takes the bits of the elements and of the blocks' largest magnitudes, and a function
# that repeats something of a block for its elements. It returns the scaled elements and the scales.
Spread = Callable[[jax.Array], jax.Array]
# A scale that is not a power of two is taken from no more than this, since products decode to bf16.
_GREATEST_AMAX = float(jnp.finfo(BF16).max)
_LEAST_SCALE = 2.0**-126  # Some devices take a subnormal for zero.


def quantize(
    x: jax.Array,
    format: Format,
    rounding: str,
    zero_points: bool = False,
    amax: jax.Array | None = None,
    row_split: tuple[str, ...] = (),
) -> Blocks:
    """For a shard, `amax` is the whole tensor's, and `row_split` has the axes that cut blocks."""
    bits = to_bits(x)
    spread = functools.partial(repeated, format=format, shape=x.shape)

    def block_max(magnitudes: jax.Array) -> jax.Array:
        own = _block_max(magnitudes, format)
        return lax.pmax(own, row_split) if row_split else own

    if format.is_integer:
        return _integers(bits, block_max, spread, format, zero_points, x.dtype)
    block_amax = block_max(bits & MAGNITUDE)
    if rounding != "nearest":
        bits = bits & SIGN | jnp.minimum(bits & MAGNITUDE, _ceiling(format.element, x.dtype))

    tensor_scale = None
    if format.is_mx or (format.is_block_fp8 and rounding == "exact_up"):
        scaled, scales = _powers_of_two(bits, block_amax, spread, format, rounding != "down")
    elif format.is_block_fp8:
        scaled, scales = _block_fp8(bits, block_amax, spread, rounding == "up")
    elif format.rule is Rule.FP8_ROW:
        scaled, scales = _fp8_row(bits, block_amax, spread)
    else:
        tensor_scale = _nvfp4_tensor_scale(finite_amax(x) if amax is None else amax)
        scaled, scales = _nvfp4(bits, block_amax, spread, tensor_scale[..., None, None])
    values = _saturate(jnp.where(spread(block_amax < INFINITY), scaled, 0), format.element)
    return Blocks(values, scales, tensor_scale, format)


def finite_amax(x: jax.Array) -> jax.Array:
    """Each matrix's largest finite magnitude, so that NaN and Inf spoil only their own blocks."""
    magnitudes = to_bits(x) & MAGNITUDE
    return from_bits(jnp.where(magnitudes < INFINITY, magnitudes, 0).max((-2, -1), initial=0))


def magnitudes_by_sign(bits: jax.Array) -> list[jax.Array]:
    """Those of the positive elements, with zeros for the rest, and those of the negative ones."""
    return [jnp.where(bits & SIGN == sign, bits & MAGNITUDE, 0) for sign in (0, SIGN)]


def _ceiling(element: np.dtype, dense: np.dtype) -> np.uint32:
    """Under a scale that is a power of two, anything larger could round up out of `dense`."""
    top = 2.0 ** (15 if dense == F16 else 127)
    return np.float32(top * (2 - float(jnp.finfo(element).eps))).view(np.uint32)


def _block_max(magnitudes: jax.Array, format: Format) -> jax.Array:
    if format.block_cols is None:
        return magnitudes.max(-1, keepdims=True, initial=0)
    *batch, rows, cols = magnitudes.shape
    down, across = format.scales_shape((rows, cols))
    padded = resized(magnitudes, (*batch, down * format.block_rows, across * format.block_cols))
    return padded.reshape(*batch, down, format.block_rows, across, format.block_cols).max((-3, -1))


def _saturate(x: jax.Array, dtype: np.dtype) -> jax.Array:
    largest = float(jnp.finfo(dtype).max)
    # The barrier keeps XLA from dropping this rounding when a conversion back follows.
    return lax.optimization_barrier(jnp.clip(x, -largest, largest).astype(dtype))


def _powers_of_two(
    bits: jax.Array, amax: jax.Array, spread: Spread, format: Format, round_up: bool
) -> tuple[jax.Array, jax.Array]:
    """MX's rule. Training gives it normal float32 scales: a least amax would crush gradients."""
    largest = np.float32(jnp.finfo(format.element).max).view(np.uint32)
    code = exponent_of(amax) - int(largest >> 23) + 127  # This is the scale's biased exponent.
    if round_up:
        code += ((amax & MANTISSA) > (largest & MANTISSA)).astype(code.dtype)
    code = jnp.maximum(code, 0 if format.is_mx else 1)
    scaled = from_bits(times_power_of_two(bits, spread(127 - code)))
    if format.is_mx:
        return scaled, jnp.where(amax < INFINITY, code, E8M0_NAN).astype(E8M0_CODES)
    return scaled, jnp.where(amax < INFINITY, from_bits(code.astype(jnp.uint32) << 23), jnp.nan)


def _block_fp8(
    bits: jax.Array, amax: jax.Array, spread: Spread, round_up: bool
) -> tuple[jax.Array, jax.Array]:
    least_amax = 1e-4  # DeepSeek's quantizer has this floor.
    scales = divide(jnp.clip(from_bits(amax), least_amax, _GREATEST_AMAX), 448)
    if round_up:
        scales = from_bits((to_bits(scales) + MANTISSA) & ~MANTISSA)
    scaled = from_bits(bits) * spread(divide(1, scales))
    return scaled, jnp.where(amax < INFINITY, scales, jnp.nan)


def _fp8_row(bits: jax.Array, amax: jax.Array, spread: Spread) -> tuple[jax.Array, jax.Array]:
    scales = jnp.maximum(divide(jnp.minimum(_flushed(amax), _GREATEST_AMAX), 448), _LEAST_SCALE)
    return divide(_flushed(bits), spread(scales)), _stored(scales, amax)


def _integers(
    bits: jax.Array,
    block_max: Callable[[jax.Array], jax.Array],
    spread: Spread,
    format: Format,
    has_zero_points: bool,
    dense: np.dtype,
) -> Blocks:
    least, most = (float(x) for x in (jnp.iinfo(format.element).min, jnp.iinfo(format.element).max))
    amax = above = below = block_max(bits & MAGNITUDE)
    if has_zero_points:
        above, below = map(block_max, magnitudes_by_sign(bits))
    part = jnp.where(from_bits(amax) < 2.0**126, 1, 0.5).astype(F32)  # The range could overflow.
    span = part * _flushed(above) + part * _flushed(below)
    scales = jnp.maximum(divide(span, part * (most - least), round_up=True), _LEAST_SCALE)
    if format.scale_dtypes[0] == BF16:
        scales = from_bits((to_bits(scales) + 0xFFFF) >> 16 << 16)

    is_finite = amax < INFINITY
    zeros = jnp.zeros_like(scales)
    if has_zero_points:
        zeros = jnp.where(is_finite, least + jnp.round(divide(_flushed(below), scales)), 0)
    # One more code away from zero would not be finite, in the input's type or in bf16.
    reach = jnp.floor(divide(min(float(jnp.finfo(dense).max), _GREATEST_AMAX), scales))
    levels = jnp.clip(
        jnp.round(divide(_flushed(bits), spread(scales))), -spread(reach), spread(reach)
    )
    codes = jnp.where(spread(is_finite), jnp.clip(levels + spread(zeros), least, most), 0)
    return Blocks(
        codes.astype(jnp.int8).astype(format.element),
        _stored(scales, amax).astype(format.scale_dtypes[0]),
        None,
        format,
        zeros.astype(jnp.int8) if has_zero_points else None,
    )


def _flushed(bits: jax.Array) -> jax.Array:
    """The float, with zero for a subnormal on every device."""
    return from_bits(jnp.where(bits & MAGNITUDE <= MANTISSA, bits & SIGN, bits))


def _stored(scales: jax.Array, amax: jax.Array) -> jax.Array:
    return jnp.where(amax < INFINITY, jnp.where(amax <= MANTISSA, 0, scales), jnp.nan)


def _nvfp4_tensor_scale(amax: jax.Array) -> jax.Array:
    # The floor keeps every divisor normal, and large enough to round subnormal inputs to zero.
    scale = jnp.maximum(divide(jnp.minimum(amax, _GREATEST_AMAX), 448 * 6), 2.0**-114)
    return jnp.where(to_bits(amax) == 0, 1, scale)


def _nvfp4(
    bits: jax.Array, amax: jax.Array, spread: Spread, tensor_scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    wanted = jnp.maximum(divide(from_bits(amax), 6 * tensor_scale), 2.0**-9)
    scales = _saturate(jnp.where(amax < INFINITY, jnp.where(amax == 0, 1, wanted), jnp.nan), E4M3)
    # -0 becomes +0, as ModelOpt has it.
    x = from_bits(jnp.where(bits & MAGNITUDE == 0, 0, bits))
    return divide(x, spread(scales.astype(F32) * tensor_scale)), scales
