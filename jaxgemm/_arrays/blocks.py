"""A block-scaled array in its stored order: what the primitives and their lowerings work on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.nibbles import Layout, relaid
from jaxgemm._arrays.node import Node, static
from jaxgemm._arrays.resize import cropped
from jaxgemm._spec.formats import F32, FP8_ROWS, Format

# A leaf is a JAX or NumPy array, or whatever a tree transformation has put in its place.
Leaf = Any


def array_module(*leaves: Leaf) -> Any:
    """NumPy if every leaf is on the host, so that rearranging them leaves them there."""
    return np if all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves) else jnp


class Blocks(Node):
    """Blocks lie along the last axis. Axes before the last two are batch axes of every leaf."""

    values: Leaf
    scales: Leaf
    tensor_scale: Leaf | None  # It has the shape of the batch, or of the batch and the rows.
    format: Format = static()
    zero_points: Leaf | None = None  # They have the shape of the scales.
    # This says which logical column each stored one is, for the whole matrix or for each row.
    # The public functions apply it, so no primitive meets one.
    order: Leaf | None = None
    layout: Layout = static(default=Layout.PLAIN)
    # Whether each row's last byte is half empty. A length would not hold for a shard.
    odd: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.values.shape)
        return (*shape[:-1], 2 * shape[-1] - self.odd) if self.has_bytes and shape else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def has_row_tensor_scale(self) -> bool:
        return self.tensor_scale is not None and self.tensor_scale.ndim == self.ndim - 1

    @property
    def prepared(self) -> bool:
        return self.layout.is_prepared

    @property
    def interleaved(self) -> bool:
        """Whether the values are in the order of `nibbles.py`."""
        return self.prepared and self.format.has_nibbles

    @property
    def has_bytes(self) -> bool:
        """Whether each element of the values' leaf holds two."""
        return self.layout.has_bytes and self.format.has_nibbles

    def map_scales(self, function: Callable[[Leaf], Leaf]) -> "Blocks":
        """Rearranges the scales, and the zero points with them."""
        zero_points = None if self.zero_points is None else function(self.zero_points)
        return self.replace(scales=function(self.scales), zero_points=zero_points)

    def plain(self) -> "Blocks":
        """The same numbers, not prepared."""
        return self.with_layout(Layout.PLAIN)

    def with_layout(self, layout: Layout) -> "Blocks":
        is_array = isinstance(self.values, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
        if layout is self.layout or not (self.format.has_nibbles and is_array):
            return self.replace(layout=layout)
        cols = self.shape[-1]
        values = relaid(self.values, cols, self.format.element, self.layout, layout)
        return self.replace(values=values, layout=layout, odd=layout.has_bytes and cols % 2 == 1)

    def with_format(self, format: Format) -> "Blocks":
        """The same numbers, in a format that refines this one."""
        if format == self.format:
            return self
        scales, shape = self.scales, format.scales_shape(self.shape)
        scales = scales if scales.dtype in format.scale_dtypes else scales.astype(F32)
        finer = self.replace(scales=scales, format=format)
        return finer.map_scales(lambda x: repeated(x, self.format, shape, format))

    def with_row_scales(self) -> "Blocks":
        """The same numbers, with square blocks cut into rows."""
        return self if self.format.block_rows == 1 else self.with_format(FP8_ROWS)

    def with_row_tensor_scale(self) -> "Blocks":
        """The same numbers, with the tensor scale repeated for each row."""
        if self.tensor_scale is None or self.has_row_tensor_scale:
            return self
        broadcast_to = array_module(self.values, self.tensor_scale).broadcast_to
        repeated = broadcast_to(self.tensor_scale[..., None], self.shape[:-1])
        return self.replace(tensor_scale=repeated)

    def broadcastable_tensor_scale(self) -> Leaf:
        """The tensor scale with as many axes as the values."""
        assert self.tensor_scale is not None
        shape = self.tensor_scale.shape
        return self.tensor_scale.reshape(shape + (1,) * (self.ndim - len(shape)))


def repeated(x: Leaf, format: Format, shape: tuple[int, ...], finer: Format | None = None) -> Leaf:
    """Repeats each block's entry of `x` for its elements, or for its blocks of a `finer` format."""
    xp = array_module(x)
    rows, cols = (finer.block_rows, finer.block_cols) if finer else (1, 1)
    if format.block_cols is None or cols is None:
        return xp.broadcast_to(x, shape)
    if format.block_rows != rows and x.ndim > 1:
        x = xp.repeat(x, format.block_rows, axis=-2)
    if format.block_cols != cols:
        x = xp.repeat(x, format.block_cols // cols, axis=-1)
    return cropped(x, shape)


Operand = jax.Array | Blocks
