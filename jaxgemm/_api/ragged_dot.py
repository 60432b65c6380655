"""A drop-in for `lax.ragged_dot`."""

import functools

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._api.blocked_axis import groups_in_stored_order, warn_of_wrong_axis
from jaxgemm._api.inlined import inlined_jit
from jaxgemm._api.multiply import as_factor
from jaxgemm._api.promotion import Factor, lax_rule, promote, result_type
from jaxgemm._api.recipes import activations_of, check_result
from jaxgemm._api.signatures import OutSharding
from jaxgemm._api.straight_through import straight_through
from jaxgemm._primitives import grouped
from jaxgemm._primitives.quantized_product import quantized_product
from jaxgemm._program.product import Product
from jaxgemm._program.recipe import Recipe
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes, G, K, M, N, grouped_axes
from jaxgemm._spec.errors import ShapeError
from jaxgemm._spec.precision import Precision, resolve_precision


def ragged_dot(
    lhs: ArrayLike | ScaledArray,
    rhs: ArrayLike | ScaledArray,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix, as `lax.ragged_dot` does.

    The sizes stay on the device, so changing them recompiles nothing.

    Args:
        lhs: `[M, K]`. A ScaledArray has its blocks along K.
        rhs: `[G, K, N]`. For scaled weights stored `[G, N, K]`, pass `w.mT`.
        group_sizes: `[G]` integers. A negative count is 0, and no group reaches past row M.
        precision: As in `matmul`.
        preferred_element_type: As in `matmul`.
        group_offset: Must be None, as in JAX.
        out_sharding: As in `matmul`.

    Returns:
        `[M, N]`. Rows past the last group are zeros.

    Raises:
        ShapeError: If the shapes do not fit.
        TypeError: If `group_sizes` does not hold integers.
        ValueError: If the blocks of `lhs` lie along M, or `precision` is unknown.
        NotImplementedError: If `group_offset` is given.

    Examples:
        >>> rows, weights = jnp.ones((4, 8)), jnp.ones((2, 8, 8)).at[1].set(2)
        >>> jaxgemm.ragged_dot(rows, weights, jnp.array([1, 2]))[:, 0]
        Array([ 8., 16., 16.,  0.], dtype=float32)
    """
    a, b = as_factor(lhs), as_factor(rhs)
    sizes = checked_sizes(a, b, group_sizes, group_offset)
    options = resolve_precision(precision), preferred_element_type, out_sharding
    return ragged_product(a, b, sizes, *options, None)


def checked_sizes(a: Factor, b: Factor, group_sizes: ArrayLike, group_offset: object) -> jax.Array:
    if group_offset is not None:
        raise NotImplementedError(
            "ragged_dot takes no group_offset, and neither does `lax.ragged_dot`. Pass the rows, "
            "weights and group sizes of only the groups that you want."
        )
    sizes = jnp.asarray(group_sizes)
    if (a.ndim, b.ndim) != (2, 3) or a.shape[1] != b.shape[1] or sizes.shape != b.shape[:1]:
        raise ShapeError(
            f"ragged_dot takes shapes [M, K], [G, K, N] and [G], not {a.shape}, {b.shape} and "
            f"{sizes.shape}. For weights stored [G, N, K], pass `w.mT`; to batch, use `jax.vmap`."
        )
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, not {sizes.dtype}. Use `astype(int)`.")
    if isinstance(a, ScaledArray) and a._transposed:
        raise ValueError(
            f"ragged_dot needs the blocks of lhs along K, but those of {a} lie along M. "
            "Quantize it with `axis=-1`."
        )
    return sizes


@functools.partial(inlined_jit, static_argnums=range(3, 7))
def ragged_product(
    a: Factor,
    b: Factor,
    sizes: jax.Array,
    precision: Precision,
    preferred: DTypeLike | None,
    out_sharding: OutSharding,
    recipe: Recipe | None,
    quantized: ScaledArray | None = None,
) -> jax.Array:
    """A recipe quantizes the operands that are dense. `quantized` is its form of `b`, if made."""
    if recipe is not None and isinstance(b, ScaledArray):

        def multiply(a: Factor, b: Factor, sizes: jax.Array) -> jax.Array:
            return ragged_product(a, b, sizes, precision, preferred, out_sharding, None)

        return straight_through(multiply, functools.partial(activations_of, recipe), a, b, sizes)
    result = result_type((a, b), preferred, lax_rule)
    result = result._replace(weak=result.weak and sizes.weak_type)  # As in JAX.
    if jnp.iinfo(sizes.dtype).max > jnp.iinfo(jnp.int32).max:
        sizes = jnp.clip(sizes, 0, jnp.iinfo(jnp.int32).max)
    sizes = sizes.astype(jnp.int32)
    if recipe is None:
        warn_of_wrong_axis(a, b, Axes((M, K), (G, K, N), (M, N)))
        a, b = promote(*groups_in_stored_order(a, b, sizes, precision), result.dtype)
    axes = grouped_axes(isinstance(b, ScaledArray) and b._transposed)
    stored = [x._blocks if isinstance(x, ScaledArray) else x for x in (a, b, sizes, quantized)]
    lhs, rhs, sizes, w_blocks = jax.tree.map(lambda leaf: leaf[None], stored)
    op = Product.of(lhs, rhs, axes, result.dtype, precision, group_sizes=sizes)
    if recipe is None:
        (out,) = grouped.multiply(op, _with_batch_axis(out_sharding))
    else:
        check_result(result.dtype)
        (out,) = quantized_product([op], recipe, _with_batch_axis(out_sharding), w_blocks=w_blocks)
    return result.mark(out.squeeze(0))


def _with_batch_axis(sharding: OutSharding) -> OutSharding:
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_with_batch_axis(sharding.spec))
    if isinstance(sharding, PartitionSpec):
        return sharding.update(partitions=(None, *sharding.partitions))
    return sharding
