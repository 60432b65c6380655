"""The grouped product, and the outer product that gives its weights' gradient.

Consecutive rows form groups of `group_sizes` rows. A negative count is 0, groups end at the last
row at the latest, and rows past the last group belong to none. Every operand has one leading batch
axis, where size 1 broadcasts. The gradients of each primitive are these same two.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jaxgemm._axes import Axes, oriented
from jaxgemm._blocks import Blocks, Operand
from jaxgemm._cuda import grouped as cuda
from jaxgemm._epilogue import sums_dtype
from jaxgemm._formats import BF16, F32
from jaxgemm._meshes import explicit_axes_of, sharding_like
from jaxgemm._portable import grouped as portable
from jaxgemm._precision import Precision, is_highest
from jaxgemm._primitives import grouped_shares
from jaxgemm._primitives.bilinear import gradient_operands, product_tangent, result_sharding
from jaxgemm._primitives.conversions import dequantize
from jaxgemm._primitives.define import Operation
from jaxgemm._primitives.grouped_shares import B, G, K, M, N
from jaxgemm._primitives.splits import Signature

_OUTER_AXES = Axes((B, M, K), (B, M, N), (B, G, K, N))


def product(
    lhs: Operand,
    rhs: Operand,
    group_sizes: jax.Array,
    *,
    rhs_is_nk: bool,
    dtype: np.dtype,
    precision: Precision,
    out_sharding: Any = None,
) -> jax.Array:
    """`[B, M, K]` x `[B, G, K, N]` (or `[B, G, N, K]`) -> `[B, M, N]`. Counts are int32 `[B, G]`.

    Two dense operands have the same dtype.
    """
    operands = lhs, rhs, group_sizes
    sharding = _result_sharding(_axes(rhs_is_nk), operands, out_sharding)
    params = {"rhs_is_nk": rhs_is_nk, "dtype": dtype, "precision": precision}
    return _product(*operands, out_sharding=sharding, **params)


def outer_product(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    *,
    dtype: np.dtype,
    precision: Precision,
    out_sharding: Any = None,
) -> jax.Array:
    """`[B, M, K]` x `[B, M, N]` -> `[B, G, K, N]`, summed over each group's rows."""
    operands = lhs, rhs, group_sizes
    sharding = _result_sharding(_OUTER_AXES, operands, out_sharding)
    return _outer_product(*operands, out_sharding=sharding, dtype=dtype, precision=precision)


def _axes(rhs_is_nk: bool | None) -> Axes:
    """None stands for the outer product."""
    if rhs_is_nk is None:
        return _OUTER_AXES
    return Axes((B, M, K), oriented((B, G, K, N), rhs_is_nk), (B, M, N))


def _signature(*_: Any, rhs_is_nk: bool | None = None, **__: Any) -> Signature:
    # Each device needs all the sizes, to know where its own groups start.
    lhs, rhs, out = _axes(rhs_is_nk)
    return Signature([lhs, rhs, (B,)], [out])


def _result_sharding(axes: Axes, operands: tuple[Any, ...], out_sharding: Any) -> Any:
    labelled = list(zip(operands, (axes.lhs, axes.rhs, (B,)), strict=True))
    return result_sharding(labelled, axes.out, out_sharding)


def _transposed(side: int, order: tuple[int, ...], *, rhs_is_nk: bool, **_: Any) -> Any:
    return {"rhs_is_nk": not rhs_is_nk} if (side, order) == (1, (0, 1, 3, 2)) else None


def _batch_size(sizes: Any) -> int:
    return next((size for size in sizes if size != 1), 1)


def _result_type(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    *,
    dtype: np.dtype,
    rhs_is_nk: bool | None = None,
    **_: Any,
) -> jax.ShapeDtypeStruct:
    axes = _axes(rhs_is_nk)
    sizes = axes.sizes(lhs.shape, rhs.shape)
    sizes[B] = _batch_size(x.shape[0] for x in (lhs, rhs, group_sizes))
    sizes[G] = group_sizes.shape[1]
    return jax.ShapeDtypeStruct(tuple(sizes[label] for label in axes.out), dtype)


def _batch(
    function: Callable[..., jax.Array],
    to_front: Callable[..., Any],
    operands: list[Any],
    dims: list[Any],
    *,
    out_sharding: Any,
    **params: Any,
) -> jax.Array:
    """Merges the mapped axis into the batch axis. What neither reaches stays shared."""
    moved = {
        position: to_front(x, dim)
        for position, (x, dim) in enumerate(zip(operands, dims, strict=True))
        if jax.tree.leaves(dim) or x.shape[0] != 1
    }
    count, batch = (_batch_size(x.shape[axis] for x in moved.values()) for axis in (0, 1))

    def merged(leaf: jax.Array) -> jax.Array:
        sharding = sharding_like(jax.typeof(leaf))
        leaf = jnp.broadcast_to(leaf, (count, batch, *leaf.shape[2:]))
        shape = (count * batch, *leaf.shape[2:])
        return lax.reshape(leaf, shape, out_sharding=_merged_sharding(sharding, leaf.ndim))

    moved = jax.tree.map(merged, moved)
    operands = [moved.get(position, x) for position, x in enumerate(operands)]
    if out_sharding is not None:
        params["out_sharding"] = _merged_sharding(out_sharding, len(out_sharding.spec))
    out = function(*operands, **params)
    return lax.reshape(out, (count, batch, *out.shape[1:]), out_sharding=out_sharding)


def _merged_sharding(sharding: Any, ndim: int) -> Any:
    if sharding is None:
        return None
    outer, inner, *rest = explicit_axes_of(sharding.spec, ndim)
    return sharding.update(spec=PartitionSpec(*(x or None for x in (outer + inner, *rest))))


def _jvp(
    function: Callable[..., jax.Array], operands: list[Any], tangents: list[Any], **params: Any
) -> tuple[jax.Array, jax.Array | None]:
    multiply = functools.partial(function, group_sizes=operands[2], **params)
    return multiply(*operands[:2]), product_tangent(multiply, operands, tangents)


def _transpose(
    gradient: Callable[..., jax.Array],
    cotangent: jax.Array,
    operands: list[Any],
    *,
    dtype: np.dtype,
    precision: Precision,
    **params: Any,
) -> dict[int, jax.Array]:
    side = 0 if ad.is_undefined_primal(operands[0]) else 1
    own = operands[side].aval
    shared = own.shape[0] != cotangent.shape[0]
    dtype = sums_dtype(own.dtype) if shared and own.dtype.itemsize < 4 else own.dtype
    factors = gradient_operands(cotangent, operands[1 - side], own.dtype, precision)
    sharding = params["out_sharding"] = sharding_like(own, jax.typeof(cotangent))
    if shared and sharding is not None:  # The members stay where they are until they are summed.
        members = jax.typeof(cotangent).sharding.spec[0]
        taken = set(jax.tree.leaves(members)) & set(jax.tree.leaves(tuple(sharding.spec)))
        spec = PartitionSpec(None if taken else members, *sharding.spec[1:])
        params["out_sharding"] = sharding.update(spec=spec)
    out = gradient(
        side, *factors, group_sizes=operands[2], dtype=dtype, precision=precision, **params
    )
    return {side: out.sum(0, keepdims=True).astype(own.dtype) if shared else out}


def _product_gradient(
    side: int, cotangent: jax.Array, other: Operand, *, rhs_is_nk: bool, **params: Any
) -> jax.Array:
    if side == 0:
        return product(cotangent, other, rhs_is_nk=not rhs_is_nk, **params)
    if isinstance(other, Blocks):  # The sum runs across its blocks, so it cannot stay narrow.
        narrow = cotangent.dtype == BF16 and not is_highest(params["precision"])
        other = dequantize(other, BF16 if narrow else F32, transposed=False)
        common = other.dtype if narrow else sums_dtype(cotangent.dtype)
        cotangent, other = cotangent.astype(common), other.astype(common)
    return outer_product(*oriented((other, cotangent), rhs_is_nk), **params)


def _outer_product_gradient(
    side: int, cotangent: jax.Array, other: jax.Array, **params: Any
) -> jax.Array:
    return product(other, cotangent, rhs_is_nk=side == 0, **params)


_product = Operation("grouped_product", _result_type, portable.product, cuda.product)
_product.define_partitioning(_signature, grouped_shares.product)
_product.define_transposed_operands(_transposed)
_product.define_batching(functools.partial(_batch, product))
_product.define_jvp(functools.partial(_jvp, product))
_product.define_transpose(functools.partial(_transpose, _product_gradient))

_outer_product = Operation(
    "grouped_outer_product",
    _result_type,
    portable.outer_product,
    cuda.outer_product,
)
_outer_product.define_partitioning(_signature, grouped_shares.outer_product)
_outer_product.define_batching(functools.partial(_batch, outer_product))
_outer_product.define_jvp(functools.partial(_jvp, outer_product))
_outer_product.define_transpose(functools.partial(_transpose, _outer_product_gradient))
