"""The function that makes a layer's hidden rows from its pre-activations.

Those are g and u, the results of the gate's and of the up product. A layer with no gate has only u.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxgemm._arrays.epilogue import ACTIVATIONS, accumulator_dtype, derivative_of
from jaxgemm._spec.formats import BF16

GatingFunction = Callable[[jax.Array, jax.Array], jax.Array]
GATINGS: dict[str, GatingFunction] = {
    **{name: functools.partial(lambda f, g, u: f(g) * u, f) for name, f in ACTIVATIONS.items()},
    "gpt_oss": lambda g, u: g * jax.nn.sigmoid(1.702 * g) * (u + 1),
}


def capped(
    g: jax.Array, u: jax.Array, limit: float | None, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """The results have `dtype`, but are compared in the accumulator's, which holds the limit."""
    if limit is None:
        return g, u
    g, u = (x.astype(accumulator_dtype(dtype)) for x in (g, u))
    g, u = jnp.where(g > limit, limit, g), jnp.where(jnp.abs(u) > limit, jnp.sign(u) * limit, u)
    return g.astype(dtype), u.astype(dtype)


class Names(NamedTuple):
    """What the user's code called a layer's arrays, for a checkpoint's policy."""

    pre_activations: tuple[tuple[str, ...], ...] = ()  # The names of any g, and those of u.
    hidden: tuple[str, ...] = ()
    are_saved: bool = False  # The policy is known to save the pre-activations.

    def of_pre_activations(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        each = self.pre_activations or [()] * len(arrays)
        return list(map(_named, each, arrays))

    def of_hidden(self, hidden: jax.Array) -> jax.Array:
        """One kernel gives all of them, so saving only g and u would not spare a rerun."""
        more = () if self.are_saved else sum(self.pre_activations, ())
        return _named(self.hidden + more, hidden)


def _named(names: tuple[str, ...], x: jax.Array) -> jax.Array:
    return functools.reduce(checkpoint_name, names, x)


class Gating(NamedTuple):
    """It takes g and u in bf16, as csrc/epilogue/gate.cuh does."""

    name: str
    limit: float | None = None
    has_gate: bool = True
    names: Names = Names()

    def __str__(self) -> str:
        return self.name if self.limit is None else f"{self.name}, limit {self.limit:g}"

    @property
    def attributes(self) -> dict[str, str | float]:
        return {"gating": self.name} | ({} if self.limit is None else {"limit": self.limit})

    def rounded(self, x: jax.Array) -> jax.Array:
        """Rounds to bf16, but never across the limit, where the derivative jumps."""
        if self.limit is not None:
            bits = np.float32(self.limit).view(np.uint32) >> 16
            within, beyond = (np.array([bits, bits + 1], np.uint32) << 16).view(np.float32)
            size = jnp.abs(x)
            sided = jnp.copysign(jnp.where(size > self.limit, beyond, within), x)
            x = jnp.where((size > within) & (size < beyond), sided, x)
        return x.astype(BF16)

    def hidden(self, g: jax.Array | None, u: jax.Array) -> jax.Array:
        if g is None:
            return ACTIVATIONS[self.name](u.astype(accumulator_dtype(u.dtype))).astype(u.dtype)
        wide = (x.astype(accumulator_dtype(u.dtype)) for x in capped(g, u, self.limit, u.dtype))
        return GATINGS[self.name](*wide).astype(u.dtype)

    def backward(
        self, g: jax.Array | None, u: jax.Array, dh: jax.Array, scores: jax.Array | None = None
    ) -> tuple[jax.Array, ...]:
        """From the hidden rows' gradient `dh`: u's gradient, any g's, and the hidden rows again.

        With `scores`, those rows are `hidden * scores`, and the scores' gradient comes last.
        """
        hidden, pullback = jax.vjp(self.hidden, g, u)
        if g is None:
            return dh * derivative_of(self.name, u), hidden
        if scores is None:
            return *pullback(dh)[::-1], hidden
        hidden, dh = hidden.astype(scores.dtype), dh.astype(scores.dtype)
        dg, du = pullback((dh * scores).astype(u.dtype))
        return du, dg, (hidden * scores).astype(u.dtype), (hidden * dh).sum(-1, keepdims=True)
