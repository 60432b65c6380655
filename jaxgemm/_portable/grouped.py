"""Grouped products as batches of dense ones, on tiles of rows that each lie in one group.

`lax.ragged_dot` masks with zeros on most devices, which costs a full product for each group and
lets a NaN in one group's weights reach them all.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import sums_dtype
from jaxgemm._portable import product as dense
from jaxgemm._portable.dequantize import dequantize
from jaxgemm._spec.axes import Axes, oriented
from jaxgemm._spec.formats import F32
from jaxgemm._spec.precision import Precision

_TILE, _M, _K, _N = range(4)


def product(
    lhs: Operand,
    rhs: Operand,
    group_sizes: jax.Array,
    *,
    rhs_is_nk: bool,
    dtype: np.dtype,
    precision: Precision,
) -> jax.Array:
    if isinstance(lhs, Blocks):
        lhs, precision = dequantize(lhs, dtype=F32, transposed=False), lax.Precision.HIGHEST
    axes = Axes((_M, _K), oriented((_K, _N), rhs_is_nk), (_M, _N))
    multiply = functools.partial(dense.product, axes=axes, dtype=dtype, precision=precision)
    # To update a part of a narrow array, XLA's CPU backend converts all of it.
    wide = F32 if dtype.itemsize < 4 else dtype

    def member(lhs: jax.Array, rhs: Operand, sizes: jax.Array) -> jax.Array:
        if 0 in (lhs.shape[0], sizes.size):
            return jnp.zeros(axes.out_shape(lhs.shape, rhs.shape[1:]), dtype)

        def of_tile(group: jax.Array, rows: jax.Array) -> jax.Array:
            matrix = jax.tree.map(lambda leaf: leaf[group], rhs)
            return multiply(_take(lhs, rows), matrix).astype(wide)

        tiles = _tiles(sizes, lhs.shape[0])
        out = lax.map(lambda tile: of_tile(*tile), (tiles.groups, tiles.rows))
        zeros = jnp.zeros((lhs.shape[0], out.shape[-1]), wide)
        return zeros.at[tiles.rows].set(out, mode="drop").astype(dtype)

    return _each_member(member, lhs, rhs, group_sizes)


def outer_product(
    lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array, *, dtype: np.dtype, precision: Precision
) -> jax.Array:
    axes = Axes((_TILE, _M, _K), (_TILE, _M, _N), (_TILE, _K, _N))
    wide = sums_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype

    def member(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        zeros = jnp.zeros((sizes.size, lhs.shape[1], rhs.shape[1]), wide)
        if 0 in (lhs.shape[0], sizes.size):
            return zeros.astype(dtype)
        tiles = _tiles(sizes, lhs.shape[0])
        a, b = _take(lhs, tiles.rows), _take(rhs, tiles.rows)
        parts = dense.product(a, b, axes=axes, dtype=wide, precision=precision)
        return zeros.at[tiles.groups].add(parts).astype(dtype)

    return _each_member(member, lhs, rhs, group_sizes)


def group_ends(sizes: jax.Array, row_count: int) -> jax.Array:
    """The row after each group, along the last axis."""
    # Oversized counts may overflow, but only after a sum has reached the last row.
    axis, last = sizes.ndim - 1, jnp.asarray(row_count, jnp.uint32)
    sums = lax.cumsum(jnp.minimum(jnp.maximum(sizes, 0).astype(jnp.uint32), last), axis)
    return lax.cummax(jnp.minimum(sums, last), axis).astype(sizes.dtype)


class _Tiles(NamedTuple):
    groups: jax.Array  # [tiles]
    rows: jax.Array  # [tiles, height], and out of bounds where the tile's group has ended.


def _tiles(sizes: jax.Array, row_count: int) -> _Tiles:
    """Tiles of the mean group's height: however the rows fall, two for each group are enough."""
    height = (row_count - 1) // sizes.size + 1
    ends = group_ends(sizes, row_count)
    counts = (jnp.diff(ends, prepend=0) + height - 1) // height
    starts, first_tiles = jnp.pad(ends[:-1], (1, 0)), jnp.cumsum(counts) - counts
    tiles = jnp.arange(2 * sizes.size)
    groups = jnp.cumsum(jnp.zeros_like(tiles).at[first_tiles].add(1, mode="drop")) - 1
    first_rows = starts[groups] + (tiles - first_tiles[groups]) * height
    rows = first_rows[:, None] + jnp.arange(height)[None]
    return _Tiles(groups, jnp.where(rows < ends[groups, None], rows, row_count))


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=0)


def _each_member(function: Callable[..., jax.Array], *operands: Any) -> jax.Array:
    """Maps over the leading axis, where size 1 broadcasts."""
    in_axes = [None if x.shape[0] == 1 else 0 for x in operands]
    members = [
        jax.tree.map(lambda leaf: leaf[0], x) if axis is None else x
        for x, axis in zip(operands, in_axes, strict=True)
    ]
    return jax.vmap(function, in_axes)(*members) if 0 in in_axes else function(*members)[None]
