"""One device's part of a grouped product, when the rows or the groups are split over a mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._portable.grouped import group_ends
from jaxgemm._primitives.bilinear import summed_over_devices
from jaxgemm._sharding.share import Share
from jaxgemm._spec.axes import G, M


def product(
    lowering: Callable[..., jax.Array],
    share: Share,
    lhs: Operand,
    rhs: Operand,
    group_sizes: jax.Array,
    *,
    dtype: np.dtype,
    **params: Any,
) -> jax.Array:
    sizes, first_row = _own_groups(share, group_sizes, lhs.shape[1])

    def multiply(dtype: np.dtype) -> jax.Array:
        out = lowering(_rolled(lhs, first_row), rhs, sizes, dtype=dtype, **params)
        # The rows of other devices' groups come last, and so are zeros.
        return out if first_row is None else _rolled(out, -first_row)

    return summed_over_devices(multiply, share, dtype, params["precision"], dtype=dtype)


def outer_product(
    lowering: Callable[..., jax.Array],
    share: Share,
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    *,
    dtype: np.dtype,
    **params: Any,
) -> jax.Array:
    sizes, first_row = _own_groups(share, group_sizes, lhs.shape[1])
    operands = _rolled(lhs, first_row), _rolled(rhs, first_row), sizes
    multiply = functools.partial(lowering, *operands, **params)
    return summed_over_devices(multiply, share, dtype, params["precision"], dtype=dtype)


def _own_groups(share: Share, sizes: jax.Array, rows: int) -> tuple[jax.Array, jax.Array | None]:
    """How many of this device's rows are in each of its groups, and where the first one starts."""
    if share.count(M) == share.count(G) == 1 or sizes.shape[1] == 0:
        return sizes, None
    ends = group_ends(sizes, rows * share.count(M)) - share.index(M) * rows
    bounds = jnp.pad(jnp.clip(ends, 0, rows), [(0, 0), (1, 0)]).astype(sizes.dtype)
    if share.count(G) == 1:
        return jnp.diff(bounds), None
    groups = sizes.shape[1] // share.count(G)
    bounds = lax.dynamic_slice_in_dim(bounds, share.index(G) * groups, groups + 1, axis=1)
    return jnp.diff(bounds), bounds[:, :1]


def _rolled(x: Any, first_row: jax.Array | None) -> Any:
    """`x[B, M, ...]`, turned so that `first_row[B, 1]` leads: that is where groups must start."""
    if first_row is None:
        return x
    if isinstance(x, Blocks):
        x = x.with_row_scales().with_row_tensor_scale()
    rows = (first_row + jnp.arange(x.shape[1])[None]) % x.shape[1]

    def take(leaf: jax.Array) -> jax.Array:
        index = jnp.expand_dims(rows, range(2, leaf.ndim))
        return jnp.take_along_axis(leaf, index, axis=1, mode="promise_in_bounds")

    return jax.tree.map(take, x)
