"""The axpy primitive."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import ad

from jaxgemm._arrays.meshes import not_reduced, sharding_like
from jaxgemm._cuda.emit import axpy as cuda
from jaxgemm._portable import axpy as portable
from jaxgemm._primitives.bilinear import ANY_SHARDING, product_tangent, result_sharding, total
from jaxgemm._primitives.define import Operation
from jaxgemm._sharding.splits import Signature


def axpy(alpha: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """`x` and `y` are alike. `alpha` has their `sums_dtype`, and a prefix of their shape."""
    labels, like_y = tuple(range(y.ndim)), sharding_like(jax.typeof(y))
    if like_y is not None and like_y.spec.reduced:  # An updated weight keeps its type.
        return jax.reshard(axpy(alpha, x, not_reduced(y)), like_y)
    alpha, x = not_reduced((alpha, x))
    sharding = result_sharding([(v, labels) for v in (y, x, alpha)], labels, ANY_SHARDING)
    if sharding is not None:  # So that the derivatives, which are plain JAX, have one type.
        x, y = jax.reshard((x, y), sharding)
    return _axpy(alpha, x, y, out_sharding=sharding)


def _signature(alpha: Any, x: Any, y: Any) -> Signature:
    labels = tuple(range(y.ndim))
    return Signature([labels] * 3, [labels])


def _result_type(alpha: Any, x: Any, y: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(y.shape, y.dtype)


def _batch(
    to_front: Callable[..., Any], operands: list[Any], dims: list[Any], **_: Any
) -> jax.Array:
    alpha = operands[0]
    if dims[0] is not None or alpha.ndim > 0:
        alpha = to_front(alpha, dims[0])
    return axpy(alpha, *map(to_front, operands[1:], dims[1:]))


def _jvp(operands: list[Any], tangents: list[Any], **_: Any) -> tuple[jax.Array, jax.Array | None]:
    # In plain JAX, where XLA fuses it with its neighbours.
    alpha, y = operands[0], operands[2]
    y_term = None if tangents[2] is None else tangents[2].astype(alpha.dtype)
    tangent = total([product_tangent(portable.times, operands, tangents), y_term])
    return axpy(*operands), None if tangent is None else tangent.astype(y.dtype)


def _transpose(cotangent: jax.Array, operands: list[Any], **_: Any) -> dict[int, jax.Array]:
    alpha, x, y = operands
    results = {2: cotangent} if ad.is_undefined_primal(y) else {}
    if ad.is_undefined_primal(x):
        results[1] = portable.times(alpha, cotangent).astype(cotangent.dtype)
    elif ad.is_undefined_primal(alpha):
        wide, summed = alpha.aval.dtype, tuple(range(alpha.aval.ndim, x.ndim))
        results[0] = (x.astype(wide) * cotangent.astype(wide)).sum(summed)
    return results


_axpy = Operation("axpy", _result_type, portable.axpy, cuda.axpy)
_axpy.define_partitioning(_signature)
_axpy.define_batching(_batch)
_axpy.define_jvp(_jvp)
_axpy.define_transpose(_transpose)
