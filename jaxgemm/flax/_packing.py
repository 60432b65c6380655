"""How a layer's kernel, with any axes, becomes a quantized `[..., out, in]` weight."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgemm._quantize import dequantize, prepare, quantize
from jaxgemm._scaled_array import ScaledArray
from jaxgemm.flax._selection import Unconvertible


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

    @classmethod
    def of_einsum(cls, shape: Sequence[int], subscripts: str) -> "Packing":
        operands, _, out = subscripts.replace(" ", "").partition("->")
        inputs, _, kernel = operands.partition(",")
        axes = {letter: axis - len(kernel) for axis, letter in enumerate(kernel)}
        in_axes = [axis for letter, axis in axes.items() if letter not in out]
        is_product = len(axes) == len(kernel) and all(letter in inputs + out for letter in kernel)
        if not (is_product and in_axes):
            raise Unconvertible(f"{subscripts!r} is not a product that names each kernel axis once")
        return cls.of(shape, [axis for x, axis in axes.items() if x not in inputs], in_axes)

    def stored_order(self, ndim: int) -> tuple[int, ...]:
        """The axes of a kernel with `ndim` of them, in the order that the weight has them."""
        merged = tuple(ndim + axis for axis in self.out_axes + self.in_axes)
        return tuple(axis for axis in range(ndim) if axis not in merged) + merged

    def kernel_shape(self, weight: ScaledArray) -> tuple[int, ...]:
        stored = weight.shape[:-2] + self.out_features + self.in_features
        order = self.stored_order(len(stored))
        return tuple(stored[order.index(axis)] for axis in range(len(stored)))

    def pack(self, kernel: Any, format: str) -> ScaledArray:
        if not jnp.issubdtype(kernel.dtype, jnp.floating):
            raise Unconvertible(f"its kernel is {kernel.dtype}, not a real float")
        if isinstance(kernel, jax.ShapeDtypeStruct):
            return _pack.eval_shape(kernel, self, format)
        return _pack(kernel, self, format)

    def unpack(self, weight: ScaledArray, dtype: Any) -> jax.Array:
        """The dense kernel."""
        stored = weight.shape[:-2] + self.out_features + self.in_features
        dense = dequantize(weight, dtype).reshape(stored)
        return jnp.moveaxis(dense, range(dense.ndim), self.stored_order(dense.ndim))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack(kernel: jax.Array, packing: Packing, format: str) -> ScaledArray:
    stored = kernel.transpose(packing.stored_order(kernel.ndim))
    leading = stored.shape[: kernel.ndim - len(packing.out_axes + packing.in_axes)]
    matrices = stored.reshape(
        *leading, *map(math.prod, (packing.out_features, packing.in_features))
    )
    return prepare(quantize(matrices, format))
