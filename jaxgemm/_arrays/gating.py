"""What makes a layer's hidden rows from its first two products, and its slopes."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._arrays.epilogue import ACTIVATIONS, sums_dtype

GATINGS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    **{name: functools.partial(lambda f, g, u: f(g) * u, f) for name, f in ACTIVATIONS.items()},
    "gpt_oss": lambda g, u: g * jax.nn.sigmoid(1.702 * g) * (u + 1),
}


def capped(
    g: jax.Array, u: jax.Array, limit: float | None, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """In `dtype`. They are compared in the sums' type, which holds the limit."""
    if limit is None:
        return g, u
    g, u = (x.astype(sums_dtype(dtype)) for x in (g, u))
    g, u = jnp.where(g > limit, limit, g), jnp.where(jnp.abs(u) > limit, jnp.sign(u) * limit, u)
    return g.astype(dtype), u.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Gating:
    """Of bf16 arguments, as csrc/epilogue/gate.cuh computes it."""

    name: str
    limit: float | None = None

    def __str__(self) -> str:
        return self.name if self.limit is None else f"{self.name}, limit {self.limit:g}"

    @property
    def attributes(self) -> dict[str, str | float]:
        """As the handlers take it."""
        return {"gating": self.name} | ({} if self.limit is None else {"limit": self.limit})

    def rounded(self, x: jax.Array, dtype: np.dtype) -> jax.Array:
        """Keeps each number on its side of the limit, and so keeps its slope."""
        if self.limit is not None:
            bits = np.float32(self.limit).view(np.uint32) >> 16
            within, beyond = (np.array([bits, bits + 1], np.uint32) << 16).view(np.float32)
            size = jnp.abs(x)
            sided = jnp.copysign(jnp.where(size > self.limit, beyond, within), x)
            x = jnp.where((size > within) & (size < beyond), sided, x)
        return x.astype(dtype)

    def hidden(self, g: jax.Array, u: jax.Array) -> jax.Array:
        wide = (x.astype(sums_dtype(u.dtype)) for x in capped(g, u, self.limit, u.dtype))
        return GATINGS[self.name](*wide).astype(u.dtype)

    def tangent(self, g: jax.Array, u: jax.Array, dg: jax.Array, du: jax.Array) -> jax.Array:
        """Of `hidden`. The backward pass keeps only `g` and `u`, none of the wider steps."""

        def linear(g: jax.Array, u: jax.Array, dg: jax.Array, du: jax.Array) -> jax.Array:
            return jax.jvp(self.hidden, (g, u), (dg, du))[1]

        return jax.checkpoint(linear, prevent_cse=False)(g, u, dg, du)

    def gradients(
        self, g: jax.Array, u: jax.Array, of_hidden: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return jax.vjp(self.hidden, g, u)[1](of_hidden)

    def scored_gradients(
        self, g: jax.Array, u: jax.Array, of_scored: jax.Array, scores: jax.Array
    ) -> tuple[jax.Array, ...]:
        """For `hidden * scores`: the gradients of g and u, itself, and parts of the scores' one."""
        hidden, of_scored = (x.astype(scores.dtype) for x in (self.hidden(g, u), of_scored))
        gradients = self.gradients(g, u, (of_scored * scores).astype(u.dtype))
        parts = (hidden * of_scored).sum(-1, keepdims=True)
        return *gradients, (hidden * scores).astype(u.dtype), parts
