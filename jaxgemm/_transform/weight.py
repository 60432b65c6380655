"""A weight on its way from a parameter to a product."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxgemm._api.quantize import dequantize
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._transform.view import Lost, Part, View, regrouped

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Origin:
    position: int  # Among the function's arrays.
    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return "/".join(map(str, self.path)) or "the weight"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """If `data` is dense, it is the value itself, and `view` says where that lay in the parameter.

    If it is quantized, it is in its stored order, and the value is that view of it times `factor`.
    """

    data: Any
    factor: Any
    origin: Origin = dataclasses.field(metadata=_STATIC)
    view: View | None = dataclasses.field(metadata=_STATIC)  # None if it is not known.
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.data, ScaledArray)

    @property
    def known_view(self) -> View:
        if self.view is None:
            raise Lost("its axes are mixed on the way to the product")
        return self.view

    def replace(self, **changes: Any) -> "Weight":
        return dataclasses.replace(self, **changes)

    def holding(self, dense: Any) -> "Weight":
        return self.replace(data=dense, factor=None)

    def dense(self) -> jax.Array:
        if not self.is_scaled:
            return self.data
        view = self.known_view
        stored = [view.parts_of(axis) for axis in range(self.data.ndim)]
        sizes = {part: part.size for parts in stored for part in parts}
        value = regrouped(dequantize(self.data, self.dtype), stored, view.axes, sizes)
        return value if self.factor is None else (value * self.factor).astype(self.dtype)

    def transposed(self, order: Sequence[int]) -> "Weight":
        return self.replace(view=self.known_view.transposed(order))

    def reshaped(self, shape: Sequence[int]) -> "Weight":
        return self.replace(view=self.known_view.reshaped(shape))

    def sliced(self, axis: int, start: Any, size: int, step: int = 1) -> "Weight":
        """`start` may be traced, but is in bounds."""
        if size == self.known_view.shape[axis]:
            return self
        part, view = self.known_view.resized(axis, size)
        if not self.is_scaled:
            return self.replace(view=view)
        is_a_run = step == 1 and part.stride * part.size == self.data.shape[part.axis]
        first, count = start * part.stride, size * part.stride
        if is_a_run and not isinstance(start, jax.Array):
            data = self._indexed(part.axis, slice(first, first + count))
        elif is_a_run and part.axis < self.data.ndim - 2:  # XLA passes this slice without a copy.
            data = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, first, count, part.axis), self.data
            )
        else:
            return self.taken(axis, start + step * np.arange(size))
        return self.replace(data=data, view=view)

    def taken(self, axis: int, positions: Any) -> "Weight":
        part, view = self.known_view.resized(axis, len(positions))
        outer = np.arange(0, self.data.shape[part.axis], part.stride * part.size)
        index = (positions * part.stride)[None, :, None] + (
            outer[:, None, None] + np.arange(part.stride)
        )
        return self.replace(data=self._indexed(part.axis, index.ravel()), view=view)

    def _indexed(self, stored_axis: int, index: Any) -> ScaledArray:
        try:
            return self.data[(slice(None),) * stored_axis + (index,)]
        except IndexError:
            raise Lost("a slice or a lookup cuts its blocks") from None

    def stored_as(self, axes: Sequence[int]) -> "Weight":
        """With these leading axes, in this order. The others have size 1."""
        others = [axis for axis in range(self.data.ndim - 2) if axis not in axes]

        def rearranged(leaf: jax.Array) -> jax.Array:
            leaf = jnp.moveaxis(leaf, (*others, *axes), range(self.data.ndim - 2))
            return leaf.reshape(leaf.shape[len(others) :])

        view = self.known_view.renumbered([*axes, self.data.ndim - 2, self.data.ndim - 1])
        return self.replace(data=jax.tree.map(rearranged, self.data), view=view)

    def squeezed(self) -> "Weight":
        return self.stored_as([axis for axis, n in enumerate(self.data.shape[:-2]) if n != 1])

    def outermost(self, axis: int) -> Part:
        """The part of `axis`, if equal runs of that axis are runs of a stored one."""
        parts = self.known_view.axes[axis]
        if len(parts) != 1 or parts[0].stride * parts[0].size != self.data.shape[parts[0].axis]:
            raise Lost(f"its axis {axis} is split, but is no outermost one of the stored array")
        return parts[0]

    def specs(self, spec: PartitionSpec, mesh: Any) -> "Weight":
        """A PartitionSpec for each leaf, from one for the value."""
        if not self.is_scaled:
            return self.replace(data=spec)
        stored = [None] * self.data.ndim
        for axis, names in enumerate(spec.partitions):
            if names and names is not PartitionSpec.UNCONSTRAINED and self.known_view.axes[axis]:
                stored[self.outermost(axis).axis] = names
        try:
            data = self.data.partition_specs(PartitionSpec(*stored), mesh)
        except ValueError as error:
            raise Lost(str(error).rstrip(".")) from None
        return self.replace(data=data, factor=None if self.factor is None else PartitionSpec())

    def with_shape(self, shape: Sequence[int]) -> "Weight":
        """For `data` that is already a share of, or gathered from, what the view is of."""
        view = self.view
        for axis, size in enumerate(shape):
            if view is not None and size != view.shape[axis]:
                view = view.resized(axis, size)[1] if len(view.axes[axis]) == 1 else None
        return self.replace(view=view)


def is_weight(x: Any) -> bool:
    return isinstance(x, Weight)


def is_scaled(x: Any) -> bool:
    return is_weight(x) and x.is_scaled


def is_matrix(shape: Sequence[int]) -> bool:
    return sum(size != 1 for size in shape) >= 2
