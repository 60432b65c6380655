"""A drop-in for `jax.nn.scaled_matmul`."""

import functools

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._api.multiply import as_factor, multiply
from jaxgemm._api.promotion import jnp_rule
from jaxgemm._api.quantize import dequantize
from jaxgemm._api.signatures import einsum_axes
from jaxgemm._arrays.meshes import explicit_spec, not_reduced, rearranged
from jaxgemm._portable.dequantize import scales_as_float32
from jaxgemm._primitives.bilinear import ANY_SHARDING
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._scaled.swizzle import swizzled_shape, unswizzle_scales
from jaxgemm._spec.formats import E8M0, E8M0_CODES, F32, FORMATS, FP8_ROWS
from jaxgemm._spec.precision import resolve_precision


def scaled_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    lhs_scales: ArrayLike,
    rhs_scales: ArrayLike,
    preferred_element_type: DTypeLike = jnp.float32,
    *,
    precision: PrecisionLike = None,
) -> jax.Array:
    """`jax.nn.scaled_matmul`: the product of two arrays, each with scales for its blocks along K.

    Where the dtypes and `ceil(K / block)` match a float format, its block applies and its kernels
    run. Other scales must divide K evenly, as in JAX, and such an operand is decoded to float32
    first.

    Args:
        lhs: `[..., M, K]`, the narrow values.
        rhs: `[..., N, K]`, with the same batch axes.
        lhs_scales: `[..., M, blocks]`. A format's scales may also be swizzled by `swizzle_scales`.
        rhs_scales: `[..., N, blocks]`, likewise.
        preferred_element_type: The result's dtype.
        precision: As in `matmul`.

    Returns:
        `[..., M, N]`.

    Raises:
        ValueError: If the operands' shapes do not fit each other or their scales, or `precision`
            is unknown.

    Examples:
        >>> a = jaxgemm.quantize(jnp.ones((1, 64)), "mxfp8")
        >>> jaxgemm.scaled_matmul(a.values, a.values, a.scales, a.scales)
        Array([[64.]], dtype=float32)
    """
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    if min(lhs.ndim, rhs.ndim) < 2 or len({(x.shape[:-2], x.shape[-1]) for x in (lhs, rhs)}) > 1:
        raise ValueError(
            "scaled_matmul takes [..., M, K] and [..., N, K] with equal batch axes and equal K, "
            f"but the shapes are {lhs.shape} and {rhs.shape}."
        )
    a, b = _operand("lhs", lhs, lhs_scales), _operand("rhs", rhs, rhs_scales)
    if not all(isinstance(x, ScaledArray) and FP8_ROWS.refines(x._blocks.format) for x in (a, b)):
        a, b = map(_without_row_format, (a, b))
    axes = einsum_axes("...mk,...nk->...mn", a.shape, b.shape)
    options = resolve_precision(precision), preferred_element_type, ANY_SHARDING, None
    return multiply(as_factor(a), as_factor(b), axes, *options, jnp_rule)


def _without_row_format(x: jax.Array | ScaledArray) -> jax.Array | ScaledArray:
    """Decodes "fp8_row" to float32, since off the FP8 cores a product would round it to bf16."""
    return dequantize(x) if isinstance(x, ScaledArray) and x.format == "fp8_row" else x


def _operand(name: str, values: jax.Array, scales: ArrayLike) -> jax.Array | ScaledArray:
    scales = jnp.asarray(scales)
    stored = E8M0_CODES if scales.dtype == E8M0 else scales.dtype
    floats = (x for x in FORMATS.values() if not x.is_integer)
    formats = [x for x in floats if values.dtype == x.element and stored in x.scale_dtypes]
    for format in formats:
        plain = format.scales_shape(values.shape)
        if scales.shape == plain:
            return ScaledArray(values, scales, format.name)
        if scales.shape == swizzled_shape(plain):
            return ScaledArray(values, unswizzle_scales(scales, plain), format.name)

    depth = values.shape[-1]
    if scales.shape[:-1] != values.shape[:-1] or not scales.shape[-1] or depth % scales.shape[-1]:
        known = "".join(f", or {f.scales_shape(values.shape)} for {f}" for f in formats)
        raise ValueError(
            f"{name}_scales {scales.dtype}{scales.shape} do not fit {name} {values.dtype}"
            f"{values.shape}. They need the shape {values.shape[:-1]} + (a divisor of {depth},)"
            f"{known}. Only a format's scales may be swizzled."
        )
    values, scales = not_reduced((values, scales))
    factors = scales_as_float32(scales.view(E8M0_CODES)) if scales.dtype == E8M0 else scales
    repeat = functools.partial(jnp.repeat, repeats=depth // scales.shape[-1], axis=-1)
    return values.astype(F32) * rearranged(repeat, factors.astype(F32), explicit_spec(values))
