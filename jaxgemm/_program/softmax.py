"""The cross-entropy of a softmax, from a few numbers for each token.

A token's logits enter only as its label's logit and as `others`, the log-sum-exp of all the rest.
Then the loss is `softplus(others - label)`, and 1 - p is `sigmoid(others - label)`. Neither
cancels as the label's probability p nears 1.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The factor of the probabilities in the gradient is kept this far from 0, since it is a divisor.
_LEAST_FACTOR = 1e-12


class Totals(NamedTuple):
    """Each has one column, and a row for each token."""

    others: jax.Array
    label: jax.Array  # It is 0 if the label is not among these logits.
    logit_sum: jax.Array | None  # Only label smoothing needs it.
    largest: jax.Array | None  # Only the argmax needs it. Both count the label's logit too.
    argmax: jax.Array | None

    @property
    def logsumexp(self) -> jax.Array:
        return jnp.logaddexp(self.others, self.label)

    def across(self, axes: tuple[str, ...]) -> "Totals":
        """The totals over the parts of the vocabulary that those named axes hold."""
        if not axes:
            return self
        shift, largest, argmax = finite_or_zero(lax.pmax(self.others, axes)), None, None
        sums, *more = lax.psum((jnp.exp(self.others - shift), self.label, self.logit_sum), axes)
        if self.largest is not None and self.argmax is not None:
            # A collective's maximum may drop NaN, but its sum does not.
            nans = jnp.where(jnp.isnan(self.largest), self.largest, 0)
            largest = lax.pmax(self.largest, axes) + lax.psum(nans, axes)
            argmax = lax.pmin(_where_largest(self.largest, largest, self.argmax), axes)
        return Totals(shift + jnp.log(sums), more[0], more[1], largest, argmax)

    def joined(self, other: Self) -> "Totals":
        both = jax.tree.map(lambda *x: jnp.stack(x), self, other)
        return jax.vmap(lambda x: x.across(("part",)), out_axes=None, axis_name="part")(both)


class Objective(NamedTuple):
    """The options of the loss. `linear_cross_entropy` has their formula.

    The loss of a token that `is_bare` is only its log-sum-exp. Such tokens go with no z-loss or
    smoothing.
    """

    vocabulary: int  # This is its whole size, of which a device or a slab may hold a part.
    softcap: float | None = None
    z_loss: float = 0.0
    label_smoothing: float = 0.0
    finds_argmax: bool = False

    def capped(self, logits: jax.Array) -> jax.Array:
        return self.softcap * jnp.tanh(logits / self.softcap) if self.softcap else logits

    def cap_derivative(self, capped: jax.Array) -> jax.Array | float:
        return 1 - jnp.square(capped / self.softcap) if self.softcap else 1.0

    def losses(self, totals: Totals, is_bare: jax.Array | None) -> jax.Array:
        losses = jax.nn.softplus(totals.others - totals.label)
        if is_bare is not None:
            return jnp.where(is_bare, totals.logsumexp, losses)
        if totals.logit_sum is not None:
            mean = totals.logit_sum / jnp.asarray(self.vocabulary, losses.dtype)
            losses += self.label_smoothing * (totals.label - mean)
        return losses + self.z_loss * jnp.square(totals.logsumexp) if self.z_loss else losses

    # The gradient of a token's capped logits is its `row_factors` times exp(logit - offset), but
    # `label_gradients` at its label. Smoothing then subtracts `smoothing` from each.

    def row_factors(self, totals: Totals, offsets: jax.Array) -> jax.Array:
        factors = jnp.exp(offsets - totals.logsumexp)
        if not self.z_loss:
            return factors
        more = 1 + 2 * self.z_loss * totals.logsumexp
        return factors * jnp.where(jnp.abs(more) < _LEAST_FACTOR, _LEAST_FACTOR, more)

    def label_gradients(self, totals: Totals, is_bare: jax.Array | None) -> jax.Array:
        p, rest = (jnp.exp(x - totals.logsumexp) for x in (totals.label, totals.others))
        if is_bare is not None:
            return jnp.where(is_bare, p, -rest)
        more = 2 * self.z_loss * totals.logsumexp * p if self.z_loss else 0
        return more + self.label_smoothing - rest

    @property
    def smoothing(self) -> jax.Array:
        return self.label_smoothing / jnp.asarray(self.vocabulary, jnp.float32)


def finite_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def logsumexp(x: jax.Array) -> jax.Array:
    """Of each row of float32, in one pass. Each partial sum is relative to its largest term."""

    # A call, as of `jnp.where`, in a reduction that proves unused crashes StableHLO's optimiser.
    def add(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        ratio = lax.select(a[0] == b[0], np.float32(1), lax.exp(-lax.abs(a[0] - b[0])))
        sums = lax.select(a[0] > b[0], a[1] + ratio * b[1], b[1] + ratio * a[1])
        return lax.max(a[0], b[0]), sums

    def in_one_pass(x: jax.Array) -> jax.Array:
        nothing = np.float32(-np.inf), np.float32(0)
        largest, sums = lax.reduce((x, jnp.ones_like(x)), nothing, add, (x.ndim - 1,))
        return largest + jnp.log(sums)

    # A CPU would add that up in a single chain, which loses too many digits.
    in_two_passes = functools.partial(jax.nn.logsumexp, axis=-1)
    return lax.platform_dependent(x, cpu=in_two_passes, default=in_one_pass)[..., None]


def first_largest(
    values: jax.Array | None, indices: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None]:
    """Each row's largest value, and the least index that has it. As in JAX, NaN is largest."""
    if values is None or indices is None:
        return None, None
    largest = values.max(-1, keepdims=True)
    return largest, _where_largest(values, largest, indices).min(-1, keepdims=True)


def _where_largest(values: jax.Array, largest: jax.Array, indices: jax.Array) -> jax.Array:
    is_largest = (values == largest) | jnp.isnan(values)
    return jnp.where(is_largest, indices, jnp.iinfo(indices.dtype).max)
