"""The public products for training in FP8."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._api.folding import Folding
from jaxgemm._api.inlined import inlined_jit
from jaxgemm._api.multiply import as_factor
from jaxgemm._api.promotion import lax_rule, result_type
from jaxgemm._api.ragged_dot import checked_sizes, ragged_product
from jaxgemm._api.recipes import check_result, find_recipe
from jaxgemm._api.signatures import OutSharding, dot_general_axes
from jaxgemm._arrays.epilogue import Epilogue, accumulator_dtype
from jaxgemm._arrays.limits import check_product
from jaxgemm._arrays.meshes import not_reduced, with_partitions
from jaxgemm._primitives.bilinear import result_sharding
from jaxgemm._primitives.deferred import Mapped, deferred
from jaxgemm._primitives.quantized_product import quantized_product
from jaxgemm._program.product import Product
from jaxgemm._program.recipe import Recipe
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import Axes, DimensionNumbers, M, N
from jaxgemm._spec.precision import Precision, resolve_precision


def quantized_dot_general(recipe: str) -> Callable[..., jax.Array]:
    """Makes a `lax.dot_general` whose product and gradients run on FP8 tensor cores.

    That function saves only its operands' 8-bit forms for the backward pass. It keeps no state,
    and differentiates once, in reverse mode. Flax layers take it as `dot_general=`.

    Args:
        recipe: "fp8_block" (1x128 blocks, and 128x128 for weights) or "mxfp8".

    Returns:
        A function with the signature of `lax.dot_general`. It takes the weight as `rhs`, and
            raises a TypeError unless both operands are dense floating-point arrays.

    Raises:
        ValueError: If `recipe` is unknown.

    Examples:
        >>> dot_general = jaxgemm.quantized_dot_general("fp8_block")
        >>> x, w = jnp.ones((1, 128), jnp.bfloat16), jnp.ones((128, 2), jnp.bfloat16)
        >>> dot_general(x, w, (((1,), (0,)), ((), ())))
        Array([[128, 128]], dtype=bfloat16)
    """
    return _instance(_QuantizedDotGeneral, find_recipe(recipe).name)


def quantized_ragged_dot(recipe: str) -> Callable[..., jax.Array]:
    """Makes a `lax.ragged_dot` that is quantized as `quantized_dot_general(recipe)` is.

    The weights' gradient starts from the 8-bit rows that the forward pass keeps. With "mxfp8" or
    `precision="highest"`, its other factor is not quantized.

    Args:
        recipe: "fp8_block" or "mxfp8".

    Returns:
        A function with the signature of `lax.ragged_dot`. It raises a TypeError unless both
            operands are dense floating-point arrays.

    Raises:
        ValueError: If `recipe` is unknown.

    Examples:
        >>> ragged_dot = jaxgemm.quantized_ragged_dot("fp8_block")
        >>> rows, weights = jnp.ones((4, 128)), jnp.ones((2, 128, 128)).at[1].set(2)
        >>> ragged_dot(rows, weights, jnp.array([1, 3]))[:, 0]
        Array([128., 256., 256., 256.], dtype=float32)
    """
    return _instance(_QuantizedRaggedDot, find_recipe(recipe).name)


@dataclasses.dataclass(frozen=True, repr=False)
class _WithRecipe:
    """Not a closure, so that a model that holds one still pickles."""

    recipe: str
    _maker: ClassVar[Any]

    def __repr__(self) -> str:
        return f"jaxgemm.{self._maker.__name__}({self.recipe!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._maker, (self.recipe,)

    def _floats(self, lhs: ArrayLike, rhs: ArrayLike) -> list[jax.Array]:
        operands: list[Any] = [as_factor(lhs), as_factor(rhs)]
        for name, operand in zip(("lhs", "rhs"), operands, strict=True):
            if isinstance(operand, ScaledArray) or not jnp.issubdtype(operand.dtype, jnp.floating):
                plain = self._maker.__name__.removeprefix("quantized_")
                raise TypeError(
                    f"{self} quantizes dense floats, but {name} is "
                    f"{getattr(operand, 'dtype', operand)}. Use `jaxgemm.{plain}`."
                )
        return operands


class _QuantizedRaggedDot(_WithRecipe):
    _maker = staticmethod(quantized_ragged_dot)

    def __call__(
        self,
        lhs: ArrayLike,
        rhs: ArrayLike,
        group_sizes: ArrayLike,
        precision: PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        group_offset: ArrayLike | None = None,
        out_sharding: OutSharding = None,
    ) -> jax.Array:
        x, w = self._floats(lhs, rhs)
        sizes = checked_sizes(x, w, group_sizes, group_offset)
        options = resolve_precision(precision), preferred_element_type, out_sharding
        return ragged_product(x, w, sizes, *options, find_recipe(self.recipe))


class _QuantizedDotGeneral(_WithRecipe):
    _maker = staticmethod(quantized_dot_general)

    def __call__(
        self,
        lhs: ArrayLike,
        rhs: ArrayLike,
        dimension_numbers: DimensionNumbers,
        precision: PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        *,
        out_sharding: OutSharding = None,
    ) -> jax.Array:
        x, w = self._floats(lhs, rhs)
        axes = dot_general_axes(dimension_numbers, x.shape, w.shape)
        options = resolve_precision(precision), preferred_element_type, out_sharding
        return recipe_product(x, w, axes, find_recipe(self.recipe), *options)


@functools.cache  # JAX's caches then meet the same function each time.
def _instance(kind: type, recipe: str) -> Callable[..., jax.Array]:
    return kind(recipe)


@functools.partial(inlined_jit, static_argnums=range(2, 7))
def recipe_product(
    x: jax.Array,
    w: jax.Array,
    axes: Axes,
    recipe: Recipe,
    precision: Precision,
    preferred: DTypeLike | None,
    out_sharding: OutSharding,
) -> jax.Array:
    result = result_type((x, w), preferred, lax_rule)
    check_result(result.dtype)
    sharding = result_sharding([(x, axes.lhs), (w, axes.rhs)], axes.out, out_sharding)
    if sharding is None:
        x, w = not_reduced((x, w))
    options = (axes,), recipe, precision, result.dtype, sharding
    return result.mark(deferred(recipe_products, x, [(w, None)], *options)[0])


def recipe_products(
    mapped: Mapped,
    x: jax.Array,
    projections: list[tuple[jax.Array, jax.Array | None]],
    each: tuple[Axes, ...],
    recipe: Recipe,
    precision: Precision,
    dtype: np.dtype,
    sharding: NamedSharding | None,
    joins: bool = False,
) -> list[jax.Array]:
    """Folds the axes into M, K and N, so that blocks run across them, and multiplies.

    Each weight comes with any bias, which has the shape of the result's features.
    """
    if sharding is not None:
        sharding = with_partitions(sharding, mapped + sharding.spec.partitions)
    foldings, ops = [], []
    for (w, bias), own in zip(projections, each, strict=True):
        axes = own.with_tokens(len(mapped))
        check_product(x, w, axes)
        sharding = sharding or result_sharding([(x, axes.lhs), (w, axes.rhs)], axes.out)
        foldings.append(
            folding := Folding(x, w, axes, sharding, recipe.activations.block_cols or 1)
        )
        (a, lhs), (b, rhs) = folding.folded(x, axes.lhs, M), folding.folded(w, axes.rhs, N)
        row = None if bias is None else folding.row(bias.astype(accumulator_dtype(dtype)))
        op = Product.of(a, b, Axes(lhs, rhs, folding.out), dtype, precision)
        ops.append(op.with_epilogue(Epilogue(bias=row)))
    per_shard = folding.may_cut_blocks((a, lhs), (b, rhs))
    outs = quantized_product(ops, recipe, folding.out_sharding, per_shard, joins=joins)
    return list(map(Folding.unfolded, foldings, outs))
