"""Data times a weight, dense or frozen, with an epilogue, and with or without a recipe."""

import functools

import jax
import numpy as np

from jaxgemm._api.multiply import multiply
from jaxgemm._api.promotion import Factor, jnp_rule
from jaxgemm._api.recipes import activations_of
from jaxgemm._api.signatures import OutSharding
from jaxgemm._api.straight_through import straight_through
from jaxgemm._api.training import recipe_product
from jaxgemm._arrays.epilogue import Epilogue, accumulator_dtype
from jaxgemm._arrays.meshes import sharding_like
from jaxgemm._primitives.epilogue import placed
from jaxgemm._program.recipe import Recipe
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes, positions
from jaxgemm._spec.precision import Precision


def linear(
    x: jax.Array,
    weight: Factor,
    axes: Axes,
    epilogue: Epilogue,
    recipe: Recipe | None,
    precision: Precision,
    dtype: np.dtype,
    out_sharding: OutSharding,
    yields: bool = False,
) -> jax.Array:
    if recipe is not None and isinstance(weight, ScaledArray):  # Blocks lie along the last axis.
        lhs = tuple(sorted(axes.lhs, key=axes.summed.__contains__))
        x, axes = x.transpose(positions(lhs, axes.lhs)), axes._replace(lhs=lhs)
    options = precision, dtype, out_sharding

    def product(x: Factor, weight: Factor, epilogue: Epilogue) -> jax.Array:
        return multiply(x, weight, axes, *options, None, jnp_rule, epilogue, yields)

    if recipe is None:
        return product(x, weight, epilogue)
    if isinstance(weight, ScaledArray):
        quantize = functools.partial(activations_of, recipe)
        out = straight_through(product, quantize, x, weight, epilogue.replace(activation=None))
        epilogue = Epilogue(activation=epilogue.activation)
    else:
        out = recipe_product(x, weight, axes, recipe, *options)
    epilogue = placed(epilogue, sharding_like(jax.typeof(out)))
    return epilogue.apply(out.astype(accumulator_dtype(dtype))).astype(dtype)
