"""A drop-in for `lax.ragged_dot`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._inlined import inlined_jit
from jaxgemm._precision import Precision, resolve_precision
from jaxgemm._primitives import grouped
from jaxgemm._products import as_factor
from jaxgemm._promotion import Factor, lax_result_type, promote
from jaxgemm._scaled_array import ScaledArray
from jaxgemm._signatures import ShapeError


def ragged_dot(
    lhs: ArrayLike | ScaledArray,
    rhs: ArrayLike | ScaledArray,
    group_sizes: ArrayLike,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix, as `lax.ragged_dot` does.

    Rows past the last group give zeros. See `matmul` for the options.

    Args:
        lhs: `[M, K]`. A ScaledArray has its blocks along K.
        rhs: `[G, K, N]`. For scaled weights stored `[G, N, K]`, pass `w.mT`.
        group_sizes: `[G]` integers. A negative count is 0, and no group reaches past row M.
        group_offset: Must be None, as in JAX.
    """
    if group_offset is not None:
        raise NotImplementedError(
            "ragged_dot takes no group_offset, and neither does `lax.ragged_dot`. Pass the rows, "
            "weights and group sizes of only the groups that you want."
        )
    a, b, sizes = as_factor(lhs), as_factor(rhs), jnp.asarray(group_sizes)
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
    options = resolve_precision(precision), preferred_element_type, out_sharding
    return _ragged_dot(a, b, sizes, *options)


@functools.partial(inlined_jit, static_argnums=range(3, 6))
def _ragged_dot(
    a: Factor,
    b: Factor,
    sizes: jax.Array,
    precision: Precision,
    preferred: DTypeLike | None,
    out_sharding: Any,
) -> jax.Array:
    a, b, dtype = promote(a, b, preferred, lax_result_type)
    if jnp.iinfo(sizes.dtype).max > jnp.iinfo(jnp.int32).max:
        sizes = jnp.clip(sizes, 0, jnp.iinfo(jnp.int32).max)
    stored = [x._blocks if isinstance(x, ScaledArray) else x for x in (a, b)]
    return grouped.product(
        *jax.tree.map(lambda leaf: leaf[None], (*stored, sizes.astype(jnp.int32))),
        rhs_is_nk=isinstance(b, ScaledArray) and b._transposed,
        dtype=dtype,
        precision=precision,
        out_sharding=_with_batch_axis(out_sharding),
    ).squeeze(0)


def _with_batch_axis(sharding: Any) -> Any:
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_with_batch_axis(sharding.spec))
    return None if sharding is None else PartitionSpec(None, *sharding)
