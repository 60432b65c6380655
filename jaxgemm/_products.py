"""The public products."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._axes import Axes, DimensionNumbers, Labels, oriented
from jaxgemm._blocks import Operand
from jaxgemm._epilogue import Epilogue
from jaxgemm._inlined import inlined_jit
from jaxgemm._precision import Precision, resolve_precision
from jaxgemm._primitives.product import product
from jaxgemm._promotion import Factor, ResultRule, lax_result_type, promote
from jaxgemm._quantize import dequantize
from jaxgemm._scaled_array import ScaledArray
from jaxgemm._signatures import dot_general_axes, einsum_axes, matmul_axes


def matmul(
    a: ArrayLike | ScaledArray,
    b: ArrayLike | ScaledArray,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    kernel: str | None = None,
) -> jax.Array:
    """`jnp.matmul`, where either operand may be a ScaledArray.

    Args:
        a: `[..., M, K]` or `[K]`.
        b: `[..., K, N]` or `[K]`. For a weight stored `[N, K]`, pass `w.mT`, which copies nothing.
        precision: As in JAX. "highest" keeps block-scaled operands off the FP8 tensor cores.
        preferred_element_type: The result's dtype. By default it is JAX's for dense operands,
            the dense operand's for dense x scaled, and float32 for scaled x scaled.
        out_sharding: As in JAX, for meshes with Explicit axes.
        kernel: One of `kernels()`, to use instead of the cost model's choice. Raises if that
            kernel cannot run this product.
    """
    a, b = as_factor(a), as_factor(b)
    axes = matmul_axes(a.shape, b.shape)
    options = resolve_precision(precision), preferred_element_type, out_sharding, kernel
    return multiply(a, b, axes, *options, jnp.result_type)


def dot_general(
    lhs: ArrayLike | ScaledArray,
    rhs: ArrayLike | ScaledArray,
    dimension_numbers: DimensionNumbers,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """`lax.dot_general`, where either operand may be a ScaledArray. See `matmul`.

    Flax layers take it as `dot_general=jaxgemm.dot_general`.
    """
    a, b = as_factor(lhs), as_factor(rhs)
    axes = dot_general_axes(dimension_numbers, a.shape, b.shape)
    options = resolve_precision(precision), preferred_element_type, out_sharding, None
    return multiply(a, b, axes, *options, lax_result_type)


def einsum(
    subscripts: str,
    a: ArrayLike | ScaledArray,
    b: ArrayLike | ScaledArray,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`jnp.einsum` for two operands, either of which may be a ScaledArray. See `matmul`."""
    a, b = as_factor(a), as_factor(b)
    axes = einsum_axes(subscripts, a.shape, b.shape)
    options = resolve_precision(precision), preferred_element_type, out_sharding, None
    return multiply(a, b, axes, *options, jnp.result_type)


def as_factor(x: Any) -> Factor:
    if isinstance(x, ScaledArray):
        x._checked_blocks()
        return x
    if x is None or isinstance(x, list | tuple | str):
        raise TypeError(
            f"An operand must be an array or a ScaledArray, not {type(x).__name__}. "
            "Convert it with `jnp.asarray`."
        )
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


@functools.partial(inlined_jit, static_argnums=range(2, 8))
def multiply(
    a: Factor,
    b: Factor,
    axes: Axes,
    precision: Precision,
    preferred: DTypeLike | None,
    out_sharding: Any,
    kernel: str | None,
    result_rule: ResultRule,
    epilogue: Epilogue | None = None,
) -> jax.Array:
    a, b, dtype = promote(a, b, preferred, result_rule)
    a, lhs = _without_private_axes(a, axes.lhs, axes.rhs + axes.out, dtype)
    b, rhs = _without_private_axes(b, axes.rhs, axes.lhs + axes.out, dtype)
    a, b, _ = promote(a, b, dtype, result_rule)
    (a_stored, lhs), (b_stored, rhs) = _stored(a, lhs), _stored(b, rhs)
    return product(
        a_stored,
        b_stored,
        Axes(lhs, rhs, axes.out),
        dtype=dtype,
        precision=precision,
        epilogue=epilogue,
        kernel=kernel,
        out_sharding=out_sharding,
    )


def _without_private_axes(
    x: Factor, labels: Labels, elsewhere: Labels, result: np.dtype
) -> tuple[Factor, Labels]:
    """Does what involves one operand alone: drops broadcast axes, takes diagonals, and sums."""
    kept = tuple(label for label in dict.fromkeys(labels) if label in elsewhere)
    if kept == labels:
        return x, labels
    private = [axis for axis, label in enumerate(labels) if label not in elsewhere]
    if len(kept) + len(private) == len(labels) and all(x.shape[axis] == 1 for axis in private):
        if not isinstance(x, ScaledArray):
            return jnp.squeeze(x, private), kept
        if max(private) < x.ndim - 2:
            return x[tuple(0 if axis in private else slice(None) for axis in range(x.ndim))], kept
    dense = dequantize(x) if isinstance(x, ScaledArray) else x
    wide = result if result.itemsize > dense.dtype.itemsize else dense.dtype
    return jnp.einsum(dense.astype(wide), labels, kept), kept


def _stored(x: Factor, labels: Labels) -> tuple[Operand, Labels]:
    if not isinstance(x, ScaledArray):
        return x, labels
    return x._blocks, oriented(labels, x._transposed)
