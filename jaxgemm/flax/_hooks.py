"""The products that `accelerate` gives to layers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxgemm._api.multiply import _without_private_axes, as_factor
from jaxgemm._api.products import dot_general, einsum
from jaxgemm._api.signatures import einsum_axes
from jaxgemm._api.training import quantized_dot_general
from jaxgemm._spec.axes import Axes, dot_general_order, positions
from jaxgemm.flax._sharding import regrouped


class Hooks(NamedTuple):
    dot_general: Callable[..., jax.Array]
    einsum: Callable[..., jax.Array]

    @classmethod
    def of(cls, recipe: str | None) -> "Hooks":
        if recipe is None:
            return cls(dot_general, einsum)
        multiply = quantized_dot_general(recipe)
        return cls(multiply, RecipeEinsum(multiply))


@dataclasses.dataclass(frozen=True)
class RecipeEinsum:
    """An einsum that keeps the weight on the right, where `jnp.einsum` may swap the operands."""

    multiply: Callable[..., jax.Array]

    def __call__(
        self, subscripts: str, x: Any, w: Any, *, out_sharding: Any = None, **options: Any
    ) -> jax.Array:
        x, w = as_factor(x), as_factor(w)
        written = einsum_axes(subscripts, x.shape, w.shape)
        x, lhs = _without_private_axes(x, written.lhs, written.rhs + written.out, x.dtype)
        w, rhs = _without_private_axes(w, written.rhs, written.lhs + written.out, w.dtype)
        axes = Axes(lhs, rhs, written.out)
        order = dot_general_order(lhs, rhs, axes.shared)
        sharding = regrouped(out_sharding, axes.out, [*zip(order)])
        y = self.multiply(x, w, axes.dimension_numbers(), out_sharding=sharding, **options)
        return y.transpose(positions(axes.out, order))
