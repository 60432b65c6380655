"""A block-scaled array in its stored order: what the primitives and their lowerings work on."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._formats import E2M1, FP8_ROWS, Format
from jaxgemm._nibbles import reorder
from jaxgemm._resize import cropped

# A JAX or NumPy array, or whatever a tree transformation has put in its place.
Leaf = Any


def array_module(*leaves: Leaf) -> Any:
    """NumPy if every leaf is on the host, so that rearranging them leaves them there."""
    return np if all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves) else jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blocks:
    """Blocks lie along the last axis. Axes before the last two are batch axes of every leaf."""

    values: Leaf
    scales: Leaf
    tensor_scale: Leaf | None  # In the shape of the batch, or of the batch and the rows.
    format: Format = dataclasses.field(metadata={"static": True})
    prepared: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def has_row_tensor_scale(self) -> bool:
        return self.tensor_scale is not None and self.tensor_scale.ndim == self.ndim - 1

    @property
    def interleaved(self) -> bool:
        """Whether the values are in the order of `_nibbles.py`. Nothing else is ever reordered."""
        return self.prepared and self.format.element == E2M1

    def replace(self, **changes: Any) -> "Blocks":
        return dataclasses.replace(self, **changes)

    def plain(self) -> "Blocks":
        """The same numbers, not prepared."""
        return self.with_layout(prepared=False)

    def with_layout(self, *, prepared: bool) -> "Blocks":
        """The same numbers, prepared or not."""
        result = self.replace(prepared=prepared)
        if result.interleaved == self.interleaved:
            return result
        return result.replace(values=reorder(self.values, to_interleaved=prepared))

    def with_row_scales(self) -> "Blocks":
        """The same numbers, with square blocks cut into rows."""
        if self.format.block_rows == 1:
            return self
        scales = self.scales
        if self.ndim > 1:
            repeated = array_module(scales).repeat(scales, self.format.block_rows, axis=-2)
            scales = cropped(repeated, (*self.shape[:-1], scales.shape[-1]))
        return self.replace(scales=scales, format=FP8_ROWS)

    def with_row_tensor_scale(self) -> "Blocks":
        """The same numbers, with the tensor scale repeated for each row."""
        if self.tensor_scale is None or self.has_row_tensor_scale:
            return self
        broadcast_to = array_module(self.tensor_scale).broadcast_to
        return self.replace(
            tensor_scale=broadcast_to(self.tensor_scale[..., None], self.shape[:-1])
        )

    def broadcastable_tensor_scale(self) -> Leaf:
        """The tensor scale with as many axes as the values."""
        assert self.tensor_scale is not None
        shape = self.tensor_scale.shape
        return self.tensor_scale.reshape(shape + (1,) * (self.ndim - len(shape)))


Operand = jax.Array | Blocks
