"""The rematerialisation policy that knows these products."""

from typing import Any

import jax
from jax.extend.core import Primitive

from jaxgemm._primitives import grouped, product

_PRODUCTS = {op.primitive for op in (product._product, grouped._product, grouped._outer_product)}


def dots_saveable(primitive: Primitive, *args: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint`: saves the results of jaxgemm's products, and of JAX's own."""
    return primitive in _PRODUCTS or jax.checkpoint_policies.dots_saveable(
        primitive, *args, **params
    )
