"""How a weight with any axes becomes a quantized `[..., out, in]` one."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxgemm._api.quantize import dequantize
from jaxgemm._arrays.meshes import explicit_spec, rearranged
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._scaled.no_array import NoArray

Split = TypeVar("Split")


@dataclasses.dataclass(frozen=True)
class Packing:
    """The kernel's axes that merge into `out` and into `in`. Its others lead, in their order.

    Axes count from the end, so that they hold for one layer and for a stack of them.
    """

    out_axes: tuple[int, ...]
    in_axes: tuple[int, ...]
    out_features: tuple[int, ...]
    in_features: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], out_axes: Sequence[int], in_axes: Sequence[int]) -> "Packing":
        sizes = (tuple(shape[axis] for axis in axes) for axes in (out_axes, in_axes))
        return cls(tuple(out_axes), tuple(in_axes), *sizes)

    @classmethod
    def of_dense(cls, shape: Sequence[int], in_count: int, out_count: int) -> "Packing":
        """For a kernel `[..., *in_features, *out_features]`."""
        return cls.of(shape, range(-out_count, 0), range(-out_count - in_count, -out_count))

    @property
    def matrix(self) -> tuple[int, int]:
        """The sizes of `out` and `in`."""
        return math.prod(self.out_features), math.prod(self.in_features)

    def stored_order(self, ndim: int) -> tuple[int, ...]:
        """The axes of a kernel with `ndim` of them, in the order that the weight has them."""
        merged = tuple(ndim + axis for axis in self.out_axes + self.in_axes)
        return tuple(axis for axis in range(ndim) if axis not in merged) + merged

    def leading_axes(self, ndim: int) -> tuple[int, ...]:
        return self.stored_order(ndim)[: ndim - len(self.out_axes + self.in_axes)]

    def kernel_shape(self, weight: ScaledArray) -> tuple[int, ...]:
        stored = weight.shape[:-2] + self.out_features + self.in_features
        order = self.stored_order(len(stored))
        return tuple(stored[order.index(axis)] for axis in range(len(stored)))

    def merged_spec(self, spec: Sequence[Split]) -> list[Split | None]:
        """How the weight's axes are sharded. Merged axes keep only their outermost one's split."""
        leading = self.leading_axes(len(spec))
        return [spec[x[0]] if x else None for x in (*zip(leading), self.out_axes, self.in_axes)]

    def merged(self, kernel: jax.Array) -> jax.Array:
        order, leading = self.stored_order(kernel.ndim), self.leading_axes(kernel.ndim)
        shape = (*(kernel.shape[axis] for axis in leading), *self.matrix)
        splits = self.merged_spec(explicit_spec(kernel))
        return rearranged(lambda x: x.transpose(order).reshape(shape), kernel, splits)

    def unpack(self, weight: ScaledArray, dtype: Any) -> jax.Array:
        """The dense kernel."""
        stored = weight.shape[:-2] + self.out_features + self.in_features
        dense = dequantize(weight, dtype).reshape(stored)
        return jnp.moveaxis(dense, range(dense.ndim), self.stored_order(dense.ndim))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Packed(NoArray):
    """A quantized parameter whose axes are merged, such as one of `[d, heads, size]`.

    `quantize_weights` and `load_weights` make it, and `accelerate` shows it to a function as a
    dense array of its `shape`. It takes part in no product of its own. It is a pytree, and may be
    saved, pickled and exported.

    Args:
        weight: The quantized matrices, `[..., out, in]`.
        packing: Which of the parameter's axes merge into `out` and into `in`.

    Examples:
        >>> def queries(w, x):
        ...     return jnp.einsum("td,dhs->ths", x, w)
        >>> w, x = jnp.ones((64, 4, 32), jnp.bfloat16), jnp.ones((8, 64), jnp.bfloat16)
        >>> jaxgemm.quantize_weights(queries, w, x, format="mxfp4")
        Packed(ScaledArray('mxfp4', shape=(128, 64), prepared), as (64, 4, 32))
    """

    # Files name this class and its fields.
    weight: ScaledArray
    packing: Packing = dataclasses.field(metadata={"static": True})

    # Unlike a ScaledArray, it takes part in no product of its own.
    __getitem__ = __jax_array__ = __matmul__ = __rmatmul__ = NoArray._refuse
    T = mT = NoArray.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense parameter that it stands for."""
        return self.packing.kernel_shape(self.weight)

    @property
    def ndim(self) -> int:
        """The number of that parameter's axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size on a device, where two 4-bit values share a byte."""
        return self.weight.nbytes

    def __repr__(self) -> str:
        has_shape = hasattr(getattr(getattr(self.weight, "_blocks", None), "values", None), "shape")
        return f"Packed({self.weight!r}{f', as {self.shape}' if has_shape else ''})"


jax.export.register_pytree_node_serialization(
    Packed,
    serialized_name="jaxgemm.Packed",
    serialize_auxdata=lambda static: json.dumps(dataclasses.astuple(*static)).encode(),
    deserialize_auxdata=lambda data: (Packing(*map(tuple, json.loads(data))),),
    from_children=lambda static, children: Packed(*children, *static),
)
