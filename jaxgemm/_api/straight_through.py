"""A product with a frozen weight, whose input is quantized but has a derivative all the same."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxgemm._primitives.define import NOT_DIFFERENTIABLE
from jaxgemm._scaled.array import ScaledArray


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def straight_through(
    multiply: Callable[..., jax.Array],
    quantize: Callable[[jax.Array], ScaledArray],
    x: jax.Array,
    weight: Any,
    added: Any,
) -> jax.Array:
    """`multiply(quantize(x), weight, added)`, with the derivative of the same on `x` itself."""
    return multiply(quantize(x), weight, added)


@functools.partial(straight_through.defjvp, symbolic_zeros=True)
def _jvp(multiply: Any, quantize: Any, primals: Any, tangents: Any) -> Any:
    (x, weight, added), (dx, dweight, dadded) = primals, tangents
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(dweight)):
        raise TypeError(f"Cannot differentiate with respect to a ScaledArray. {NOT_DIFFERENTIABLE}")

    def filled(primal: jax.Array, tangent: Any) -> jax.Array:
        return jnp.zeros_like(primal) if isinstance(tangent, SymbolicZero) else tangent

    moves = jax.tree.map(filled, (x, added), (dx, dadded))
    _, dy = jax.jvp(lambda x, added: multiply(x, weight, added), (x, added), moves)
    return straight_through(multiply, quantize, *primals), dy
