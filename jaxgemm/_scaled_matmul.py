"""A drop-in for `jax.nn.scaled_matmul`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._formats import E8M0, E8M0_CODES, F32, FORMATS, Format
from jaxgemm._meshes import explicit_spec, rearranged
from jaxgemm._portable.dequantize import scales_as_float32
from jaxgemm._primitives.bilinear import ANY_SHARDING
from jaxgemm._products import einsum
from jaxgemm._scaled_array import ScaledArray
from jaxgemm._swizzle import swizzled_shape, unswizzle_scales


def scaled_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    lhs_scales: ArrayLike,
    rhs_scales: ArrayLike,
    preferred_element_type: DTypeLike = jnp.float32,
    *,
    precision: Any = None,
) -> jax.Array:
    """Multiplies `lhs[..., M, K]` by `rhs[..., N, K]`, each with scales for blocks along K.

    Scales are plain, `[..., rows, blocks]`, or as `swizzle_scales` returns them. Where the dtypes
    and `ceil(K / block)` match a format, that format's block applies and its kernels run. Other
    scales must divide K evenly, as in JAX, and such an operand is decoded to float32 first.
    """
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    if min(lhs.ndim, rhs.ndim) < 2 or (lhs.shape[:-2], lhs.shape[-1]) != (
        rhs.shape[:-2],
        rhs.shape[-1],
    ):
        raise ValueError(
            "scaled_matmul takes [..., M, K] and [..., N, K] with equal batch axes and equal K, "
            f"but the shapes are {lhs.shape} and {rhs.shape}."
        )
    a, b = _operand("lhs", lhs, lhs_scales), _operand("rhs", rhs, rhs_scales)
    return einsum(
        "...mk,...nk->...mn",
        a,
        b,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=ANY_SHARDING,
    )


def _operand(name: str, values: jax.Array, scales: ArrayLike) -> jax.Array | ScaledArray:
    scales = jnp.asarray(scales)
    formats = [format for format in FORMATS.values() if _has_dtypes(format, values, scales)]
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
    factors = scales_as_float32(scales.view(E8M0_CODES)) if scales.dtype == E8M0 else scales
    repeat = functools.partial(jnp.repeat, repeats=depth // scales.shape[-1], axis=-1)
    return values.astype(F32) * rearranged(repeat, factors.astype(F32), explicit_spec(values))


def _has_dtypes(format: Format, values: jax.Array, scales: jax.Array) -> bool:
    stored = E8M0_CODES if scales.dtype == E8M0 else scales.dtype
    return values.dtype == format.element and stored in format.scale_dtypes
