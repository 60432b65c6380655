"""The public function that moves any function's or module's products to jaxgemm."""

import functools
import types
from collections.abc import Sequence
from typing import cast

import jax

from jaxgemm._api.recipes import find_recipe
from jaxgemm._transform import modules
from jaxgemm._transform.arguments import check_where, checked_positions
from jaxgemm._transform.functions import Options, accelerated
from jaxgemm._transform.graph import Parameter
from jaxgemm._transform.modules import Model
from jaxgemm._transform.selection import Where


def accelerate(
    fn: Model,
    recipe: str | None = None,
    *,
    weights: int | Sequence[int] = 0,
    where: Where | None = None,
) -> Model:
    """`fn`, with its products on jaxgemm where that gains. `explain` lists them.

    It converts products of data and a weight, and large ones of float32 or complex64. Any
    parameter may be a ScaledArray, which `fn` sees as a dense array. `fn` is traced as by
    `jax.jit`, once for each value of the arguments that are not arrays. Updates to NNX objects are
    kept. Take gradients outside.

    Args:
        fn: A function, or an NNX, Linen or Equinox module, whose own parameters are the weights.
        recipe: "fp8_block" or "mxfp8" runs the weights' products and their gradients in FP8. By
            default it spares vocabularies, routers, thin weights, adapters, products at "highest",
            and narrow products of many tokens.
        weights: The positional arguments of a function that hold parameters.
        where: `where(path, weight)` picks weights by their keys, shape and dtype, in place of the
            defaults. It returns whether to convert one, a recipe for it, or "dense" for none.

    Returns:
        A function with the signature of `fn`. For a module, a copy of it, with the same parameters.

    Raises:
        TypeError: If `fn` or `where` is no function, or a module is given `weights`. At a call, if
            `weights` names no argument, or one that is no array cannot be compared by value.
        ValueError: If `recipe` is unknown. At a call, if `fn` updates an argument in place, other
            than an NNX object or a `jax.Ref`.

    Examples:
        >>> def model(params, x):
        ...     return jax.nn.relu(x @ params["w"])
        >>> params, x = {"w": jnp.ones((128, 128), jnp.bfloat16)}, jnp.ones((8, 128), jnp.bfloat16)
        >>> fp8_model = jaxgemm.accelerate(model, "fp8_block")
        >>> fp8_model(params, x)[0, :2]
        Array([128, 128], dtype=bfloat16)
    """
    if recipe is not None:
        find_recipe(recipe)
    is_linen = modules.is_module(fn, "flax.linen")
    if not is_linen and (own := modules.own_function(fn)) is None:
        options = Options(recipe, where, checked_positions(fn, weights, where))
        return cast(Model, accelerated(cast(modules.Method, fn), options))
    check_where(where)
    modules.check_no_positions(weights)
    if is_linen:
        from jaxgemm._transform.linen_modules import accelerated_linen

        return accelerated_linen(fn, recipe, where)
    assert own
    if own.module is not fn:
        method = accelerated(own.function, Options(recipe, where))
        return cast(Model, types.MethodType(method, own.module))
    is_nnx = modules.is_module(fn, "flax.nnx")
    convert = modules.accelerated_nnx if is_nnx else modules.accelerated_equinox
    return convert(fn, recipe, where and functools.partial(_ask, where))


def _ask(where: Where, parameter: Parameter) -> object:
    return where(parameter.path, jax.ShapeDtypeStruct(parameter.shape, parameter.dtype))
