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

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import sums_dtype
from jaxgemm._arrays.meshes import explicit_axes_of, explicit_spec, sharding_like, with_partitions
from jaxgemm._cuda import lower
from jaxgemm._cuda.emit.conversions import quantize as cuda_quantize
from jaxgemm._portable import grouped as portable
from jaxgemm._portable.quantize import quantize as portable_quantize
from jaxgemm._primitives import grouped_shares
from jaxgemm._primitives.bilinear import gradient_operands, product_tangent, result_sharding
from jaxgemm._primitives.conversions import dequantize
from jaxgemm._primitives.define import Operation
from jaxgemm._sharding.splits import Signature
from jaxgemm._spec.axes import B, broadcast_size, grouped_axes, grouped_shape, oriented
from jaxgemm._spec.formats import BF16, F32
from jaxgemm._spec.precision import Precision, is_highest


def product(
    lhs: Operand,
    rhs: Operand,
    group_sizes: jax.Array,
    *,
    rhs_is_nk: bool | None = None,
    dtype: np.dtype,
    precision: Precision,
    out_sharding: Any = None,
    **quantizing: Any,
) -> jax.Array:
    """`[B, M, K]` x `[B, G, K, N]` (or `[B, G, N, K]`) -> `[B, M, N]`. Counts are int32 `[B, G]`.

    Without `rhs_is_nk`, the outer product `[B, M, K]` x `[B, M, N]` -> `[B, G, K, N]`, summed over
    each group's rows. Two dense operands have the same dtype, unless `formats` and a `rounding`
    have each device quantize its own share of them.
    """
    axes = grouped_axes(rhs_is_nk)
    labelled = [(lhs, axes.lhs), (rhs, axes.rhs), (group_sizes, (B,))]
    sharding = result_sharding(labelled, axes.out, out_sharding)
    bind = _outer_product if rhs_is_nk is None else functools.partial(_product, rhs_is_nk=rhs_is_nk)
    params = {"out_sharding": sharding, "dtype": dtype, "precision": precision}
    return bind(lhs, rhs, group_sizes, **params, **quantizing)


def _quantizing(quantize: Callable[..., Blocks], lowering: Callable[..., jax.Array]) -> Any:
    def lower(*operands: Any, formats: Any = (), rounding: str = "", **params: Any) -> jax.Array:
        if not formats:
            return lowering(*operands, **params)
        options = {"rounding": rounding} | {x: params[x] for x in params.keys() & {"gpu"}}
        lhs = quantize(operands[0], format=formats[0], transposed=False, **options)
        rhs = quantize(
            operands[1], format=formats[1], transposed=not params["rhs_is_nk"], **options
        )
        return lowering(lhs, rhs, operands[2], **params | {"rhs_is_nk": True})

    return lower


def _signature(*_: Any, rhs_is_nk: bool | None = None, **__: Any) -> Signature:
    # Each device needs all the sizes, to know where its own groups start.
    lhs, rhs, out = grouped_axes(rhs_is_nk)
    return Signature([lhs, rhs, (B,)], [out])


def _transposed(side: int, order: tuple[int, ...], *, rhs_is_nk: bool, **_: Any) -> Any:
    return {"rhs_is_nk": not rhs_is_nk} if (side, order) == (1, (0, 1, 3, 2)) else None


def result_type(*operands: Any, dtype: np.dtype, rhs_is_nk: bool | None = None, **_: Any) -> Any:
    shape = grouped_shape(grouped_axes(rhs_is_nk), *(x.shape for x in operands))
    return jax.ShapeDtypeStruct(shape, dtype)


def _batch(
    multiply: Callable[..., jax.Array],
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
    count, batch = (broadcast_size(x.shape[axis] for x in moved.values()) for axis in (0, 1))

    def merged(leaf: jax.Array) -> jax.Array:
        sharding = sharding_like(jax.typeof(leaf))
        leaf = jnp.broadcast_to(leaf, (count, batch, *leaf.shape[2:]))
        shape = (count * batch, *leaf.shape[2:])
        return lax.reshape(leaf, shape, out_sharding=_merged_sharding(sharding, leaf.ndim))

    moved = jax.tree.map(merged, moved)
    operands = [moved.get(position, x) for position, x in enumerate(operands)]
    params["out_sharding"] = out_sharding and _merged_sharding(out_sharding, len(out_sharding.spec))
    out = multiply(*operands, **params)
    return lax.reshape(out, (count, batch, *out.shape[1:]), out_sharding=out_sharding)


def _merged_sharding(sharding: Any, ndim: int) -> Any:
    if sharding is None:
        return None
    outer, inner, *rest = explicit_axes_of(sharding.spec, ndim)
    return with_partitions(sharding, (x or None for x in (outer + inner, *rest)))


def _jvp(operands: list[Any], tangents: list[Any], **params: Any) -> Any:
    multiply = functools.partial(product, group_sizes=operands[2], **params)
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
        members, spec = explicit_spec(cotangent)[0], sharding.spec.partitions
        taken = set(jax.tree.leaves(members)) & set(jax.tree.leaves(spec))
        spec = (None if taken else members, *spec[1:])
        unreduced = sharding.spec.unreduced - set(jax.tree.leaves(spec))
        params["out_sharding"] = sharding.update(spec=PartitionSpec(*spec, unreduced=unreduced))
    out = gradient(
        side, *factors, group_sizes=operands[2], dtype=dtype, precision=precision, **params
    )
    if shared:
        total = sharding and with_partitions(sharding, sharding.spec.partitions[1:])
        out = lax.reduce_sum(out, (0,), out_sharding=total)[None].astype(own.dtype)
    return {side: out}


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
    return product(*oriented((other, cotangent), rhs_is_nk), **params)


def _outer_product_gradient(
    side: int, cotangent: jax.Array, other: jax.Array, **params: Any
) -> jax.Array:
    return product(other, cotangent, rhs_is_nk=side == 0, **params)


def define_like_outer_product(operation: Operation) -> None:
    """For another way to compute it, which has no derivative."""
    operation.define_partitioning(_signature, grouped_shares.outer_product)
    operation.define_batching(functools.partial(_batch, operation))
    operation.forbid_differentiation("twice through a quantized product")


_product = Operation(
    "grouped_product",
    result_type,
    _quantizing(portable_quantize, portable.product),
    _quantizing(cuda_quantize, lower.grouped_product),
)
_product.define_partitioning(_signature, grouped_shares.product)
_product.define_transposed_operands(_transposed)
_product.define_transpose(functools.partial(_transpose, _product_gradient))

_outer_product = Operation(
    "grouped_outer_product", result_type, portable.outer_product, lower.grouped_product
)
_outer_product.define_partitioning(_signature, grouped_shares.outer_product)
_outer_product.define_transpose(functools.partial(_transpose, _outer_product_gradient))
for _operation in (_product, _outer_product):
    _operation.define_batching(functools.partial(_batch, product))
    _operation.define_jvp(_jvp)
