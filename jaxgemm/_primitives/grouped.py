"""The primitive of a grouped product. Its gradients are grouped products too."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import accumulator_dtype
from jaxgemm._arrays.meshes import explicit_axes_of, explicit_spec, sharding_like, with_partitions
from jaxgemm._portable.grouped import group_ends
from jaxgemm._primitives.bilinear import (
    gradient_operands,
    linear_operand,
    product_tangent,
    result_sharding,
    summed_over_devices,
)
from jaxgemm._primitives.conversions import dequantize
from jaxgemm._primitives.define import (
    Labelled,
    Operation,
    Sharding,
    ToFront,
    is_mapped,
    labelled,
    not_differentiable,
)
from jaxgemm._program.conversions import Dequantize
from jaxgemm._program.op import Outputs, Run
from jaxgemm._program.product import Product
from jaxgemm._program.recipe import QuantizedProduct
from jaxgemm._sharding.shard import Shard
from jaxgemm._spec.axes import Axes, B, G, Labels, M, broadcast_size
from jaxgemm._spec.formats import BF16, F32
from jaxgemm._spec.precision import is_highest


def multiply(op: Product, out_sharding: object = None) -> Outputs:
    """Two dense operands have the same dtype, unless a recipe quantizes them."""
    sharding = result_sharding(_parts(op), op.out_labels, out_sharding)
    return operation(op, out_sharding=sharding)


def _parts(op: Product) -> list[tuple[Operand, Labels]]:
    # Each device needs all the sizes, to know where its own groups start.
    return [(op.lhs, op.axes.lhs), (op.rhs, op.axes.rhs), (op.sizes, (B,))]


def _labelled(op: Product) -> Labelled:
    lhs, rhs, sizes = _parts(op)
    return labelled(lhs, rhs, (op.epilogue, op.out_labels), sizes, results=[op.out_labels])


def _batch(to_front: ToFront, op: Product, dims: Product, sharding: Sharding) -> jax.Array:
    """Merges the mapped axis into the batch axis. An operand that has neither stays shared."""
    operands, mapped = (op.lhs, op.rhs, op.sizes), (dims.lhs, dims.rhs, dims.group_sizes)
    moved = {
        position: to_front(x, dim)
        for position, (x, dim) in enumerate(zip(operands, mapped, strict=True))
        if is_mapped(dim) or x.shape[0] != 1
    }
    count, batch = (broadcast_size(x.shape[axis] for x in moved.values()) for axis in (0, 1))

    def merged(leaf: jax.Array) -> jax.Array:
        sharding = _merged_sharding(sharding_like(jax.typeof(leaf)), leaf.ndim)
        leaf = jnp.broadcast_to(leaf, (count, batch, *leaf.shape[2:]))
        return lax.reshape(leaf, (count * batch, *leaf.shape[2:]), out_sharding=sharding)

    lhs, rhs, sizes = (dict(enumerate(operands)) | jax.tree.map(merged, moved)).values()
    op = op.with_operands(lhs, rhs, group_sizes=sizes)
    (out,) = multiply(op, _merged_sharding(sharding, len(op.out_labels) + 1))
    return lax.reshape(out, (count, batch, *out.shape[1:]), out_sharding=sharding)


def _merged_sharding(sharding: Sharding, ndim: int) -> Sharding:
    if sharding is None:
        return None
    outer, inner, *rest = explicit_axes_of(sharding.spec, ndim)
    return with_partitions(sharding, (x or None for x in (outer + inner, *rest)))


def _jvp(op: Product, tangents: Product, sharding: Sharding) -> tuple[Outputs, Outputs]:
    if isinstance(op, QuantizedProduct):
        raise not_differentiable("twice through a quantized product")

    def term(lhs: Operand, rhs: Operand) -> jax.Array:
        return multiply(op.with_operands(lhs, rhs), sharding)[0]

    tangent = product_tangent(term, op.lhs, op.rhs, tangents.lhs, tangents.rhs)
    return multiply(op, sharding), (tangent,)


def _transpose(op: Product, cotangent: jax.Array) -> Iterator[tuple[object, jax.Array]]:
    own, other, axes = linear_operand(op)
    aval, shared = own.aval, own.aval.shape[0] != cotangent.shape[0]
    cotangent, other = gradient_operands(cotangent, other, aval.dtype, op.precision)
    if G in axes.lhs and isinstance(other, Blocks):  # The sum runs across its blocks.
        narrow = cotangent.dtype == BF16 and not is_highest(op.precision)
        common = BF16 if narrow else accumulator_dtype(cotangent.dtype)
        other = dequantize(Dequantize(other, BF16 if narrow else F32)).astype(common)
        cotangent = cotangent.astype(common)
    whole = sharding = sharding_like(aval, jax.typeof(cotangent))
    if shared and whole is not None:  # The batch elements stay where they are until their sum.
        batch, spec = explicit_spec(cotangent)[0], whole.spec.partitions
        taken = set(jax.tree.leaves(batch)) & set(jax.tree.leaves(spec))
        spec = (None if taken else batch, *spec[1:])
        unreduced = whole.spec.unreduced - set(jax.tree.leaves(spec))
        sharding = whole.update(spec=PartitionSpec(*spec, unreduced=unreduced))
    factors, gradient = (cotangent, other), Axes(axes.out, axes.rhs, axes.lhs)
    if G in axes.out or axes.lhs[-2] not in axes.out:  # The factor with the result's rows leads.
        factors, gradient = (other, cotangent), gradient.swapped()  # type: ignore[assignment]
    dtype = accumulator_dtype(aval.dtype) if shared and aval.dtype.itemsize < 4 else aval.dtype
    product = Product.of(*factors, gradient, dtype, op.precision, group_sizes=op.sizes)
    (out,) = multiply(product, sharding)
    if shared:
        total = whole and with_partitions(whole, whole.spec.partitions[1:])
        out = lax.reduce_sum(out, (0,), out_sharding=total)[None].astype(aval.dtype)
    yield own, out


def _on_shard(run: Run, shard: Shard, op: Product) -> jax.Array:
    """One device's part, when the rows or the groups are split over a mesh."""
    sizes, first_row = _own_groups(shard, op.sizes, op.lhs.shape[1])
    lhs, rhs = _rolled(op.lhs, first_row), _rolled(op.rhs, first_row) if op.sums_groups else op.rhs

    def own(dtype: np.dtype) -> jax.Array:
        (out,) = run(op.with_operands(lhs, rhs, group_sizes=sizes, dtype=dtype))
        # The rows of other devices' groups come last, and so are zeros.
        return out if first_row is None or op.sums_groups else _rolled(out, -first_row)

    return summed_over_devices(own, shard, op.dtype, op.precision, dtype=op.dtype)


def _own_groups(shard: Shard, sizes: jax.Array, rows: int) -> tuple[jax.Array, jax.Array | None]:
    """How many of this device's rows are in each of its groups, and where the first one starts."""
    if shard.count(M) == shard.count(G) == 1 or sizes.shape[1] == 0:
        return sizes, None
    ends = group_ends(sizes, rows * shard.count(M)) - shard.index(M) * rows
    bounds = jnp.pad(jnp.clip(ends, 0, rows), [(0, 0), (1, 0)]).astype(sizes.dtype)
    if shard.count(G) == 1:
        return jnp.diff(bounds), None
    groups = sizes.shape[1] // shard.count(G)
    bounds = lax.dynamic_slice_in_dim(bounds, shard.index(G) * groups, groups + 1, axis=1)
    return jnp.diff(bounds), bounds[:, :1]


def _rolled(x: Any, first_row: jax.Array | None) -> Any:
    """Rotates the rows of `x[B, M, ...]` so that `first_row[B, 1]` leads, as groups must."""
    if first_row is None:
        return x
    if isinstance(x, Blocks):
        x = x.with_row_scales().with_row_tensor_scale()
    rows = (first_row + jnp.arange(x.shape[1])[None]) % x.shape[1]

    def take(leaf: jax.Array) -> jax.Array:
        index = jnp.expand_dims(rows, range(2, leaf.ndim))
        return jnp.take_along_axis(leaf, index, axis=1, mode="promise_in_bounds")

    return jax.tree.map(take, x)


operation = Operation("grouped_product", _batch, _jvp, _transpose, _labelled, _on_shard)
