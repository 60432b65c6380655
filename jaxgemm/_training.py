"""The public product for training in FP8."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._axes import Axes, DimensionNumbers
from jaxgemm._folding import Folding
from jaxgemm._formats import FORMATS
from jaxgemm._inlined import inlined_jit
from jaxgemm._precision import Precision, resolve_precision
from jaxgemm._primitives.bilinear import result_sharding
from jaxgemm._primitives.quantized_product import M, N, Recipe, quantized_product
from jaxgemm._products import as_factor
from jaxgemm._promotion import lax_result_type, product_types
from jaxgemm._scaled_array import ScaledArray
from jaxgemm._signatures import dot_general_axes

_RECIPES = {
    "fp8_block": Recipe(FORMATS["fp8_1x128"], FORMATS["fp8_128x128"], "exact_up"),
    "mxfp8": Recipe(FORMATS["mxfp8"], FORMATS["mxfp8"], "up"),
}


def quantized_dot_general(recipe: str) -> Callable[..., jax.Array]:
    """Returns a `lax.dot_general` whose product and gradients run on FP8 tensor cores.

    It takes dense floating-point arrays, with the weight as `rhs`, and saves only their 8-bit
    forms for the backward pass. It keeps no state, and differentiates once, in reverse mode.

    Args:
        recipe: "fp8_block" (1x128 blocks, and 128x128 for weights) or "mxfp8".
    """
    if not isinstance(recipe, str) or recipe not in _RECIPES:
        raise ValueError(f"Unknown recipe {recipe!r}. Use {' or '.join(map(repr, _RECIPES))}.")
    return _FUNCTIONS[recipe]


@dataclasses.dataclass(frozen=True, repr=False)
class _QuantizedDotGeneral:
    """Not a closure, so that a model that holds one still pickles."""

    recipe: str

    def __repr__(self) -> str:
        return f"jaxgemm.quantized_dot_general({self.recipe!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return quantized_dot_general, (self.recipe,)

    def __call__(
        self,
        lhs: ArrayLike,
        rhs: ArrayLike,
        dimension_numbers: DimensionNumbers,
        precision: Any = None,
        preferred_element_type: DTypeLike | None = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        x, w = as_factor(lhs), as_factor(rhs)
        for name, operand in (("lhs", x), ("rhs", w)):
            if isinstance(operand, ScaledArray) or not jnp.issubdtype(operand.dtype, jnp.floating):
                raise TypeError(
                    f"{self} quantizes dense floats, but {name} is "
                    f"{getattr(operand, 'dtype', operand)}. Use `jaxgemm.dot_general`."
                )
        axes = dot_general_axes(dimension_numbers, x.shape, w.shape)
        options = resolve_precision(precision), preferred_element_type, out_sharding
        return _as_matrices(x, w, axes, _RECIPES[self.recipe], *options)


_FUNCTIONS = {recipe: _QuantizedDotGeneral(recipe) for recipe in _RECIPES}


@functools.partial(inlined_jit, static_argnums=range(2, 7))
def _as_matrices(
    x: jax.Array,
    w: jax.Array,
    axes: Axes,
    recipe: Recipe,
    precision: Precision,
    preferred: DTypeLike | None,
    out_sharding: Any,
) -> jax.Array:
    """Folds the axes into M, K and N, so that blocks run across them, and multiplies."""
    _, dtype = product_types(x, w, preferred, lax_result_type)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"A quantized product gives floats, so its result cannot be {dtype}.")
    sharding = result_sharding([(x, axes.lhs), (w, axes.rhs)], axes.out, out_sharding)
    folding = Folding(x, w, axes, sharding, recipe.activations.block_cols)
    (x, lhs), (w, rhs) = folding.folded(x, axes.lhs, M), folding.folded(w, axes.rhs, N)
    options: dict[str, Any] = {
        "dtype": dtype,
        "precision": precision,
        "out_sharding": folding.out_sharding,
    }
    return folding.unfolded(quantized_product(x, w, Axes(lhs, rhs, folding.out), recipe, **options))
