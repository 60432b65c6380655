"""The 32x4x4 scale layout that Blackwell's tensor cores, cuBLAS and cuDNN use."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgemm._arrays.meshes import explicit_spec, rearranged
from jaxgemm._arrays.resize import cropped, resized
from jaxgemm._spec.formats import E8M0, ceil_div

_Array = TypeVar("_Array", np.ndarray, jax.Array)


def swizzled_shape(shape: Sequence[int]) -> tuple[int, ...]:
    *batch, rows, cols = shape
    return (*batch, ceil_div(rows, 128), ceil_div(cols, 4), 32, 16)


def swizzle_scales(scales: ArrayLike) -> jax.Array:
    """Rearranges scales into the 32x4x4 layout of Blackwell's libraries.

    Args:
        scales: `[..., R, C]`, with C blocks in each of R rows.

    Returns:
        `[..., ceil(R / 128), ceil(C / 4), 32, 16]`. Ragged shapes are padded with zero bytes.

    Raises:
        ValueError: If `scales` has fewer than two axes.

    Examples:
        >>> jaxgemm.swizzle_scales(jnp.ones((200, 6), jnp.uint8)).shape
        (2, 2, 32, 16)
    """
    scales = jnp.asarray(scales)
    if scales.ndim < 2:
        raise ValueError(f"Scales to swizzle have shape [..., rows, blocks], not {scales.shape}.")
    if scales.dtype == E8M0:  # Padding in this dtype would give NaN, since it has no zero.
        return lax.bitcast_convert_type(swizzle_scales(scales.view(jnp.uint8)), E8M0)
    return rearranged(_swizzle, scales, explicit_spec(scales))


def _swizzle(scales: jax.Array) -> jax.Array:
    *batch, down, across, _, _ = shape = swizzled_shape(scales.shape)
    padded = resized(scales, (*batch, down * 128, across * 4))
    return padded.reshape(*batch, down, 4, 32, across, 4).swapaxes(-4, -2).reshape(shape)


def unswizzle_scales(swizzled: ArrayLike, shape: Sequence[int]) -> jax.Array:
    """Undoes `swizzle_scales`.

    Args:
        swizzled: `[..., ceil(R / 128), ceil(C / 4), 32, 16]`.
        shape: That of the plain scales, `(..., R, C)`. Its batch axes may be left out.

    Returns:
        `[..., R, C]`, without the padding.

    Raises:
        ValueError: If scales of that `shape` do not swizzle to the shape of `swizzled`.

    Examples:
        >>> swizzled = jaxgemm.swizzle_scales(jnp.array([[1, 2, 3]], jnp.uint8))
        >>> jaxgemm.unswizzle_scales(swizzled, (1, 3))
        Array([[1, 2, 3]], dtype=uint8)
    """
    swizzled = jnp.asarray(swizzled)
    batch = swizzled.shape[:-4]
    plain = (*batch, *shape) if len(shape) == 2 else tuple(shape)
    if len(plain) < 2:
        raise ValueError(f"Plain scales have shape [..., rows, blocks], not {plain}.")
    if swizzled.shape != swizzled_shape(plain):
        raise ValueError(
            f"Scales of shape {plain} swizzle to {swizzled_shape(plain)}, but these have shape "
            f"{swizzled.shape}."
        )
    undo = functools.partial(from_tiles, plain=plain)
    return rearranged(undo, swizzled, explicit_spec(swizzled)[:-2])


def from_tiles(swizzled: _Array, plain: tuple[int, ...]) -> _Array:
    """Unswizzles without checks. A NumPy array stays on the host."""
    *batch, down, across, _, _ = swizzled.shape
    tiles = swizzled.reshape(*batch, down, across, 32, 4, 4).swapaxes(-4, -2)
    return cropped(tiles.reshape(*batch, down * 128, across * 4), plain)
