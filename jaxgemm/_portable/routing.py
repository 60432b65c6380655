"""Sorts tokens' choices of experts, and moves rows into that order and back."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm._arrays.order import Order
from jaxgemm._portable.grouped import group_ends
from jaxgemm._spec.formats import F32, I32


def sort(experts: jax.Array, scores: jax.Array, count: int, multiple: int) -> Order:
    (tokens, k), (length,) = experts.shape, Order.types(experts, count, multiple).tokens.shape
    keys = jnp.where((experts >= 0) & (experts < count), experts, count).ravel()
    positions = jnp.arange(tokens * k, dtype=I32)
    ordered, choices = lax.sort((keys, positions), num_keys=1)
    sizes = jnp.zeros(count, I32).at[keys].add(1, mode="drop")
    padding = -sizes % multiple
    placed = positions + take(jnp.cumsum(padding) - padding, ordered)
    is_chosen = ordered < count
    rows = jnp.zeros_like(choices).at[choices].set(jnp.where(is_chosen, placed, -1))
    placed = jnp.where(is_chosen, placed, length)
    of_rows = jnp.full(length, -1, I32).at[placed].set(choices, mode="drop")
    own_scores = take(scores.ravel().astype(F32), of_rows)
    return Order(sizes + padding, rows.reshape(tokens, k), of_rows // k, own_scores)


def padded(sizes: jax.Array, row_count: int, multiple: int) -> Order:
    """Of rows that are in their groups already. It has only sizes and tokens."""
    choices = jax.ShapeDtypeStruct((row_count, 1), I32)
    (length,) = Order.types(choices, sizes.size, multiple).tokens.shape
    ends = group_ends(sizes, row_count)
    padding = -jnp.diff(ends, prepend=0) % multiple
    sizes = jnp.diff(ends, prepend=0) + padding
    groups = experts_of_rows(sizes, length)
    tokens = jnp.arange(length, dtype=I32) - take(jnp.cumsum(padding) - padding, groups)
    return Order(sizes, None, jnp.where(tokens < take(ends, groups), tokens, -1), None)


def take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """With zeros for any index outside `x`."""
    return x.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def experts_of_rows(sizes: jax.Array, length: int) -> jax.Array:
    """The number of experts, for a row past the last group."""
    return jnp.zeros(length, I32).at[jnp.cumsum(sizes)].add(1, mode="drop").cumsum()


def combine(
    y: jax.Array,
    rows: jax.Array,
    scores: jax.Array | None = None,
    experts: jax.Array | None = None,
    biases: jax.Array | None = None,
) -> jax.Array:
    """The sum of each token's rows of `y`, each with its expert's bias, and times its score."""
    terms = take(y, rows).astype(F32)
    if biases is not None and experts is not None:
        terms += take(biases, experts).astype(F32)
    if scores is not None:
        terms *= jnp.where(rows < 0, 0, scores.astype(F32))[..., None]
    return terms.sum(1).astype(y.dtype)
