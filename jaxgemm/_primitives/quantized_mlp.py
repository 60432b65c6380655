"""A gated MLP of dense matrices in block FP8, with its gradients. It is for arrays on no mesh.

It quantizes as three of `quantized_product` would. But the hidden rows leave the first kernel in
FP8, and one pass over g and u makes every form that the gradients need.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.gating import Gating
from jaxgemm._arrays.layer_step import Kind, LayerStep
from jaxgemm._arrays.meshes import varying_alike
from jaxgemm._primitives.conversions import quantizable, quantize, quantize_both, quantize_slopes
from jaxgemm._primitives.mlp import mlp
from jaxgemm._primitives.product import product
from jaxgemm._primitives.quantized_product import Recipe
from jaxgemm._primitives.stepped import stepped
from jaxgemm._spec.axes import Axes
from jaxgemm._spec.formats import BF16, F32
from jaxgemm._spec.precision import Precision

# Every product here is of two matrices with their blocks along the last axis.
_AXES = Axes((0, 1), (2, 1), (0, 2))


class _Plan(NamedTuple):
    recipe: Recipe
    gating: Gating
    precision: Precision
    dtype: np.dtype
    terms: tuple[Epilogue, ...]  # With a ShapeDtypeStruct for each.

    def step(self, keeps: bool) -> LayerStep:
        return LayerStep(Kind.GATE, self.gating, keeps, self.recipe.rounding)

    def multiply(self, a: Blocks, b: Blocks, dtype: np.dtype = BF16, **more: Any) -> jax.Array:
        return product(a, b, _AXES, dtype=dtype, precision=self.precision, **more)


def quantized_mlp(
    x: jax.Array,
    weights: tuple[jax.Array, ...],
    terms: tuple[Epilogue, ...],
    *options: Any,
) -> jax.Array:
    """`x[tokens, d]` through gate, up and down, in bf16. The options are the first of a `_Plan`."""
    types = jax.tree.map(lambda term: jax.ShapeDtypeStruct(term.shape, term.dtype), terms)
    leaves, tree = jax.tree.flatten((x, weights, terms))
    return _layer(_Plan._make((*options, types)), *jax.tree.unflatten(tree, varying_alike(leaves)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(plan: _Plan, x: jax.Array, weights: Any, terms: Any) -> jax.Array:
    _, activations, squares, rounding = plan.recipe
    gate, up, down = (quantize(w, squares, rounding, transposed=True) for w in weights)
    first = quantize(x, activations, rounding, transposed=False), up, terms[1], gate, terms[0]
    params = {"axes": _AXES, "gate_labels": _AXES.rhs, "down_axes": Axes((0, 2), (3, 2), (0, 3))}
    options = {"step": plan.step(keeps=False), "dtype": plan.dtype, "precision": plan.precision}
    return mlp(first, down, terms[2], **params, **options)


def _forward(plan: _Plan, x: jax.Array, weights: Any, terms: Any) -> tuple[jax.Array, Any]:
    _, activations, squares, rounding = plan.recipe
    rows, columns = quantize_both(x, activations, rounding)
    for_dx, (gate, up, down) = zip(
        *(quantize_both(w, squares, rounding) for w in weights), strict=True
    )
    options: Any = {"step": plan.step(keeps=True), "dtype": BF16, "precision": plan.precision}
    hidden, g, u = stepped(rows, up, terms[1], gate, terms[0], axes=_AXES, **options)
    return plan.multiply(hidden, down, plan.dtype, epilogue=terms[2]), (columns, for_dx, g, u)


def _backward(plan: _Plan, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    (x, (gate, up, down), g, u), (_, activations, _, rounding) = saved, plan.recipe
    dy_rows, dy_columns = quantize_both(quantizable(dy), activations, rounding)
    of_hidden = plan.multiply(dy_rows, down)
    dg, dg_columns, du, du_columns, hidden = quantize_slopes(g, u, of_hidden, plan.gating, rounding)
    options: Any = {"step": LayerStep(Kind.PAIR), "dtype": BF16, "precision": plan.precision}
    (dx,) = stepped(du, up, Epilogue(), dg, gate, axes=_AXES, **options)
    pairs = (x, dg_columns), (x, du_columns), (hidden, dy_columns)
    of_weights = tuple(plan.multiply(*pair, coarse_scales=True) for pair in pairs)
    results = *plan.gating.gradients(g, u, of_hidden), dy
    return dx, of_weights, tuple(map(_of_terms, plan.terms, results))


def _of_terms(types: Epilogue, gradient: jax.Array) -> Epilogue:
    def summed(term: Any) -> jax.Array:
        axes = [axis for axis, size in enumerate(term.shape) if size == 1]
        return gradient.sum(axes, F32, keepdims=True).astype(term.dtype)

    return jax.tree.map(summed, types)


_layer.defvjp(_forward, _backward)
