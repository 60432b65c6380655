"""`moe` on the primitives that take its steps into the kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxgemm._arrays.meshes import varying_alike
from jaxgemm._layers import fused
from jaxgemm._layers.layer import Options, Projection, Weights
from jaxgemm._primitives import experts as primitives
from jaxgemm._primitives.conversions import quantize, quantize_both
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.formats import BF16, I32
from jaxgemm._spec.precision import is_highest

Stored = tuple[Any, bool]  # An operand, and whether it is `[E, out, in]`.


def obstacle(options: Options, x: jax.Array, experts: jax.Array, weights: Weights) -> str | None:
    """Why the layer must be composed of separate products, if it must."""
    sizes = [size for leaf in jax.tree.leaves((x, experts, weights)) for size in leaf.shape]
    reasons = {
        "it has no gate": weights.gate is None,
        "XLA places its routing on the mesh": fused.is_on_mesh(options, x, weights),
        "a size is symbolic, or zero": not all(isinstance(size, int) and size for size in sizes),
        "its recipe is summed exactly": options.recipe and is_highest(options.precision),
    }
    own = next((text for text, holds in reasons.items() if holds), None)
    return own or fused.obstacle(options, x, weights)


def layer(
    options: Options,
    composed: Callable[..., jax.Array],
    *arguments: Any,
) -> jax.Array:
    """For matrices of tokens. With frozen weights, `composed` gives the derivatives."""
    x, experts, scores, weights = arguments
    count = weights.up.weight.shape[0]
    if experts.dtype != I32:
        experts = jnp.where((experts >= 0) & (experts < count), experts, count).astype(I32)
    weights = Weights._make(
        each if each.bias is None else each._replace(bias=each.bias.astype(BF16))
        for each in weights
    )
    leaves, tree = jax.tree.flatten((x, experts, scores, weights))
    return _layer(options, composed, *jax.tree.unflatten(tree, varying_alike(leaves)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _layer(options: Options, _: Any, *arguments: Any) -> jax.Array:
    *of_tokens, weights = arguments
    forms = [_forms(options, each, needs_both=False)[0] for each in weights]
    return _run(primitives.forward, options, forms, _biases(weights), *of_tokens, keeps=False)[0]


def _forms(options: Options, projection: Projection, needs_both: bool) -> tuple[Stored, Stored]:
    """Of a weight: for its own product, and for the gradient of that product's input."""
    w, recipe = (
        projection.weight if projection.quantized is None else projection.quantized,
        options.recipe,
    )
    if isinstance(w, ScaledArray):
        return ((w._blocks, w._transposed),) * 2
    if recipe is None:
        return ((w, False),) * 2
    if not needs_both:
        return ((quantize(w, recipe.weights, recipe.rounding, transposed=True), True),) * 2
    plain, turned = quantize_both(w, recipe.weights, recipe.rounding)
    return (turned, True), (plain, False)


def _biases(weights: Any) -> tuple[Any, ...]:
    return tuple(each.bias for each in weights)


def _run(operation: Any, options: Options, forms: Any, *operands: Any, **params: Any) -> Any:
    weights, is_nk = zip(*forms, strict=True)
    params |= {"gating": fused.gating_of(options), "precision": options.precision}
    rounding = options.recipe and options.recipe.rounding
    return operation(
        *weights, *operands, out_sharding=None, is_nk=is_nk, rounding=rounding, **params
    )


def _forward(options: Options, composed: Callable[..., jax.Array], *primals: Any) -> Any:
    """Returns the result and its pullback, which JAX takes as a pytree of what it keeps."""
    x, experts, scores, weights = custom_vjp_primal_tree_values(primals)
    if isinstance(weights.up.weight, ScaledArray) or isinstance(weights.down.weight, ScaledArray):
        return _through(composed, primals)
    forms, for_dx = zip(*(_forms(options, each, needs_both=True) for each in weights), strict=True)
    biases = _biases(weights)
    out, *kept = _run(primitives.forward, options, forms, biases, x, experts, scores, keeps=True)
    operands, is_nk = zip(*for_dx, strict=True)
    pullback = functools.partial(_pullback, options, is_nk, scores.dtype)
    return out, jax.tree_util.Partial(pullback, operands, biases, x, experts, *kept)


def _pullback(options: Options, is_nk: Any, scores_dtype: Any, weights: Any, *more: Any) -> Any:
    forms = zip(weights, is_nk, strict=True)
    *of_weights, of_biases, dx, of_scores = _run(primitives.backward, options, forms, *more)
    of_projections = Weights._make(map(Projection, of_weights, of_biases))
    return ((dx, None, of_scores.astype(scores_dtype), of_projections),)


def _through(composed: Callable[..., jax.Array], primals: Any) -> Any:
    def function(moving: Any) -> jax.Array:
        return composed(*jax.tree.map(lambda x, y: x.value if y is None else y, primals, moving))

    return jax.vjp(function, jax.tree.map(lambda x: x.value if x.perturbed else None, primals))


def _backward(options: Options, _: Any, pullback: Any, dy: Any) -> Any:
    return (None,) * 4 if isinstance(dy, SymbolicZero) else pullback(dy)[0]


_layer.defvjp(_forward, _backward, symbolic_zeros=True)
