"""The product primitive: two operands, dense or block-scaled, with labelled axes.

Labels make the transformations simple, and none of them moves data. `vmap` adds a label wherever
the mapped axis lies, and a gradient is the same product with two of the three roles exchanged.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec

from jaxgemm._axes import Axes, Labels
from jaxgemm._blocks import Blocks, Operand
from jaxgemm._cuda import product as cuda
from jaxgemm._formats import BF16, F32
from jaxgemm._portable import product as portable
from jaxgemm._precision import Precision, is_highest
from jaxgemm._primitives.define import NOT_DIFFERENTIABLE, Operation, Structure, explicit_spec


def product(
    lhs: Operand,
    rhs: Operand,
    axes: Axes,
    *,
    dtype: np.dtype,
    precision: Precision,
    kernel: str | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Two dense operands have the same dtype."""
    # Under `vmap` a single row becomes a matrix whose rows belong to different members. Square
    # blocks must not span those, and neither must the MX guard, which weighs all of rhs's rows.
    lhs, rhs = (x.with_row_scales() if _is_scaled_row(x) else x for x in (lhs, rhs))
    if _is_scaled_row(rhs) and all(isinstance(x, Blocks) and x.format.is_mx for x in (lhs, rhs)):
        precision = lax.Precision.HIGHEST
    params = {"axes": axes, "dtype": dtype, "precision": precision, "kernel": kernel}
    if kernel is not None:
        cuda.check_forced_kernel(lhs, rhs, **params)
    result_specs = functools.partial(_result_spec, lhs, rhs, axes, out_sharding)
    return _product(lhs, rhs, result_specs=result_specs, **params)


def _is_scaled_row(x: Operand) -> TypeGuard[Blocks]:
    return isinstance(x, Blocks) and x.ndim == 1


def _result_type(lhs: Any, rhs: Any, *, axes: Axes, dtype: np.dtype, **_: Any) -> Any:
    return jax.ShapeDtypeStruct(axes.out_shape(lhs.shape, rhs.shape), dtype)


def _result_spec(lhs: Operand, rhs: Operand, axes: Axes, out_sharding: Any) -> Any:
    if isinstance(out_sharding, NamedSharding):
        return out_sharding
    if out_sharding is not None:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            raise ValueError(
                f"out_sharding={out_sharding} needs a mesh with Explicit axes: call "
                "`jax.set_mesh`, or pass a NamedSharding."
            )
        return out_sharding
    if not any(any(explicit_spec(leaf)) for leaf in jax.tree.leaves((lhs, rhs))):
        return None
    in_lhs, in_rhs = (
        dict(zip(labels, explicit_spec(jax.tree.leaves(x)[0]), strict=True))
        for x, labels in ((lhs, axes.lhs), (rhs, axes.rhs))
    )
    spec = [in_lhs.get(label) or in_rhs.get(label) for label in axes.out]
    used = jax.tree.leaves(spec)
    if len(set(used)) < len(used) or any(in_lhs[k] and in_rhs[k] for k in axes.summed):
        raise TypeError(
            f"Operands sharded as {tuple(in_lhs.values())} and {tuple(in_rhs.values())} leave the "
            "result's sharding open. Pass `out_sharding=`."
        )
    return PartitionSpec(*spec)


def _batch(
    to_front: Callable[..., Any], operands: list[Any], dims: list[Any], *, axes: Axes, **params: Any
) -> jax.Array:
    mapped = axes.unused_label()

    def with_label(x: Operand, dim: Any, labels: Labels) -> tuple[Operand, Labels]:
        if not jax.tree.leaves(dim):
            return x, labels
        if isinstance(x, Blocks):
            return to_front(x, dim), (mapped, *labels)
        return x, (*labels[:dim], mapped, *labels[dim:])

    (lhs, lhs_labels), (rhs, rhs_labels) = map(with_label, operands, dims, (axes.lhs, axes.rhs))
    return product(lhs, rhs, Axes(lhs_labels, rhs_labels, (mapped, *axes.out)), **params)


def _jvp(primals: Any, tangents: Any, *, structure: Structure, **params: Any) -> Any:
    lhs, rhs = structure.of(primals)
    out = product(lhs, rhs, **params)
    terms = []
    for side, tangent in enumerate(structure.of(tangents)):
        leaves = jax.tree.leaves(tangent, is_leaf=lambda leaf: isinstance(leaf, ad.Zero))
        if all(isinstance(leaf, ad.Zero) for leaf in leaves):
            continue
        if isinstance(tangent, Blocks):
            raise TypeError(
                f"Cannot differentiate with respect to a ScaledArray. {NOT_DIFFERENTIABLE}"
            )
        terms.append(product(*((tangent, rhs) if side == 0 else (lhs, tangent)), **params))
    if not terms or not jnp.issubdtype(out.dtype, jnp.inexact):
        return [out], [ad.Zero(jax.typeof(out).to_tangent_aval())]
    return [out], [functools.reduce(lax.add, terms)]


def _transpose(
    cotangents: Any, *leaves: Any, structure: Structure, axes: Axes, precision: Precision, **_: Any
) -> list[Any]:
    (cotangent,) = cotangents
    results: list[Any] = [None] * len(leaves)
    if isinstance(cotangent, ad.Zero):
        return results
    # The linear operand is dense, so it is the first leaf or the last.
    position = 0 if ad.is_undefined_primal(leaves[0]) else -1
    dtype = leaves[position].aval.dtype
    other = structure.of(leaves)[-1 - position]
    own_labels, other_labels, out_labels = axes if position == 0 else axes.swapped()

    # bf16 has float32's range, so the cotangent can join it on the tensor cores. f16 has not.
    if dtype == BF16 and cotangent.dtype == F32 and not is_highest(precision):
        cotangent = cotangent.astype(BF16)
    with jax.numpy_dtype_promotion("standard"):
        narrow = min(cotangent.dtype.itemsize, dtype.itemsize) == 1
        common = F32 if narrow else jnp.promote_types(cotangent.dtype, dtype)
    if not isinstance(other, Blocks):
        other = other.astype(common)
    results[position] = product(
        cotangent.astype(common),
        other,
        Axes(out_labels, other_labels, own_labels),
        dtype=dtype,
        precision=precision,
    )
    return results


_product = Operation("product", _result_type, portable.product, cuda.product)
_product.define_batching(_batch)
ad.primitive_jvps[_product.primitive] = _jvp
ad.primitive_transposes[_product.primitive] = _transpose
