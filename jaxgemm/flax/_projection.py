"""What a dense or einsum layer computes, from a quantized weight. NNX and Linen share it."""

import dataclasses
import functools
import math
import string
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgemm._api.gemm import gemm
from jaxgemm._api.products import einsum
from jaxgemm._api.quantize import quantize
from jaxgemm._api.signatures import dot_general_axes
from jaxgemm._api.straight_through import straight_through
from jaxgemm._arrays.meshes import explicit_spec
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes, Labels, positions
from jaxgemm._transform.packing import Packing
from jaxgemm.flax._sharding import regrouped


@dataclasses.dataclass(frozen=True)
class Numerics:
    """A layer's dtypes and precision, as Flax has them, and the format of its inputs."""

    activations: str | None = None
    kernel_dtype: Any = None  # Before it was quantized. It still takes part in promotion.
    dtype: Any = None
    precision: Any = None
    preferred_element_type: Any = None

    @classmethod
    def of(cls, layer: Any, kernel_dtype: Any, activations: str | None) -> "Numerics":
        preferred = getattr(layer, "preferred_element_type", None)
        return cls(activations, kernel_dtype, layer.dtype, layer.precision, preferred)


def dense_axes(
    x: jax.Array, kernel_shape: tuple[int, ...], summed: Sequence[int], batch: Sequence[int]
) -> Axes:
    """The product of Flax's general dense layers, which sort the input's axes."""
    summed, batch = (sorted(a + x.ndim if a < 0 else a for a in axes) for axes in (summed, batch))
    in_kernel = range(len(batch) + len(summed))
    numbers = ((summed, in_kernel[len(batch) :]), (batch, in_kernel[: len(batch)]))
    return dot_general_axes(numbers, x.shape, kernel_shape)


def fits(packing: Packing, axes: Axes) -> bool:
    """Whether the product treats each merged axis of the weight as one."""
    summed, free = ([axes.rhs[axis] for axis in x] for x in (packing.in_axes, packing.out_axes))
    return (
        all(len(set(labels)) == len(labels) for labels in (axes.lhs, axes.rhs))
        and all(label in axes.lhs and label not in axes.out for label in summed)
        and all(label in axes.out and label not in axes.lhs for label in free)
    )


def project(
    x: jax.Array,
    weight: ScaledArray,
    bias: jax.Array | None,
    packing: Packing,
    axes: Axes,
    numerics: Numerics,
    out_sharding: Any = None,
) -> jax.Array:
    """The layer's result. `axes` are those of its product with the dense kernel."""
    x, bias, dtype = _promote(x, bias, numerics)
    options = {"precision": numerics.precision, "preferred_element_type": dtype}
    if bias is not None:
        sizes = dict(zip(axes.rhs, packing.kernel_shape(weight), strict=True))
        bias = bias.reshape([sizes.get(label, 1) for label in axes.out])
    if fits(packing, axes):
        arguments = packing, axes, numerics.activations, options, out_sharding
        if bias is not None and out_sharding is None and _fuses(weight, bias, axes, dtype):
            return _packed_product(x, weight, bias, *arguments)
        y = _packed_product(x, weight, None, *arguments)
    else:
        warnings.warn(
            f"{_subscripts(axes)!r} does not sum along the axes that this weight was quantized "
            "for, so each call decodes it. Leave the layer out with `where` to avoid that.",
            stacklevel=3,
        )
        kernel = packing.unpack(weight, dtype)
        y = einsum(_subscripts(axes), x, kernel, out_sharding=out_sharding, **options)
    return y if bias is None else y + bias


def _fuses(weight: ScaledArray, bias: jax.Array, axes: Axes, dtype: Any) -> bool:
    """Whether `gemm` gives the shape, dtype and sharding that adding the bias afterwards would."""
    return (
        weight.ndim == 2
        and set(axes.lhs) <= set(axes.rhs + axes.out)
        and jnp.result_type(dtype, bias) == dtype
        and not any(explicit_spec(bias))
    )


def _promote(
    x: jax.Array, bias: jax.Array | None, numerics: Numerics
) -> tuple[jax.Array, jax.Array | None, Any]:
    """Flax's promotion, except that `x` never widens: that would cost the 16-bit kernels."""
    dtype = numerics.dtype
    if dtype is None:
        dtype = jnp.result_type(*(t for t in (x, bias, numerics.kernel_dtype) if t is not None))
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    if not jnp.issubdtype(x.dtype, jnp.inexact) or x.dtype.itemsize >= jnp.dtype(dtype).itemsize:
        x = x.astype(dtype)
    result = dtype if numerics.preferred_element_type is None else numerics.preferred_element_type
    return x, None if bias is None else bias.astype(dtype), result


def _packed_product(
    x: jax.Array,
    weight: ScaledArray,
    bias: jax.Array | None,
    packing: Packing,
    axes: Axes,
    activations: str | None,
    options: dict[str, Any],
    out_sharding: Any,
) -> jax.Array:
    summed, free = (tuple(axes.rhs[a] for a in x) for x in (packing.in_axes, packing.out_axes))
    rows, leading, kept = (_without(labels, summed + free) for labels in axes)
    k = axes.unused_label()
    merged = Axes((*rows, k), (*leading, k + 1, k), (*kept, k + 1))
    x = x.transpose(positions(rows + summed, axes.lhs))
    x = x.reshape(*x.shape[: len(rows)], math.prod(packing.in_features))

    if bias is not None:
        kept = rows  # `gemm` leaves them in their order.
        bias = bias.transpose(positions(kept + free, axes.out)).ravel()
    fused, sharding = bias is not None, regrouped(out_sharding, axes.out, [*zip(kept), free])

    def multiply(x: Any, weight: ScaledArray, bias: jax.Array | None) -> jax.Array:
        if fused:
            return gemm(x, weight.mT, bias=bias, **options)
        return einsum(_subscripts(merged), x, weight, out_sharding=sharding, **options)

    if activations is None:
        y = multiply(x, weight, bias)
    else:
        quantizer = functools.partial(quantize, format=activations)
        y = straight_through(multiply, quantizer, x, weight, bias)
    y = y.reshape(
        y.shape[:-1] + packing.out_features,
        out_sharding=regrouped(out_sharding, axes.out, [*zip(kept + free)]),
    )
    return y.transpose(positions(axes.out, kept + free))


def _without(labels: Labels, removed: Labels) -> Labels:
    return tuple(label for label in labels if label not in removed)


def _subscripts(axes: Axes) -> str:
    return "{},{}->{}".format(*("".join(string.ascii_letters[i] for i in x) for x in axes))
