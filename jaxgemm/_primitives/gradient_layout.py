"""Writes the gradient of `w.mT` in the layout that `w` is stored in.

A custom call fixes its result's layout. XLA would carry the wrong one into the optimizer, and copy
the parameter and its state to match. Only a lowering rule can see that an operand is transposed, so
the forward pass records that in an empty array, and the backward pass marks a factor with it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jaxgemm._arrays.node import Tree
from jaxgemm._primitives.slices import adds_leading_axis, made_by, permutation_of
from jaxgemm._spec.axes import swap_last_two

_layout, _mark = Primitive("jaxgemm_layout"), Primitive("jaxgemm_mark")


def layout_of(operand: jax.Array) -> jax.Array:
    """An empty array, which records whether the operand's last two axes were swapped."""
    return _layout.bind(lax.stop_gradient(operand))


def transposed_layout() -> jax.Array:
    """That record for an operand which is known to be swapped. No `jit` can come between."""
    return layout_of(jnp.zeros((0, 1)).T)


def marked(factor: Tree, layout: jax.Array) -> Tree:
    """The same factor. Its product comes out in the layout that was recorded."""
    first, *others = jax.tree.leaves(factor)
    first = _mark.bind(first, layout, is_active=True)
    return jax.tree.unflatten(jax.tree.structure(factor), [first, *others])


def with_gradient_like(term: jax.Array, operand: jax.Array) -> jax.Array:
    """A term of a product's tangent, whose transpose gives the gradient of `operand`."""
    return _mark.bind(term, layout_of(operand), is_active=False) if operand.ndim > 1 else term


def is_marked(value: Any) -> bool:
    while made_by(value) == "convert":
        value = value.owner.operands[0]
    return unmarked(value) is not value


def unmarked(value: Any) -> Any:
    is_mark = made_by(value) == "reverse" and not len(value.owner.attributes["dimensions"])
    return value.owner.operands[0] if is_mark else value


def _with_mark(value: Any) -> Any:
    return stablehlo.reverse(value, [])  # It reverses no axis, so XLA drops it.


def _is_swapped(value: Any) -> bool:
    while made_by(value) == "convert" or adds_leading_axis(value):
        value = value.owner.operands[0]
    if (order := permutation_of(value)) is None or len(order) < 2:
        return False
    is_swap = tuple(order) == swap_last_two(tuple(range(len(order))))
    return is_swap and not _is_swapped(value.owner.operands[0])


def _empty(_: object) -> np.ndarray:
    return np.zeros(0, bool)


def _layout_type(operand: Any) -> jax.core.ShapedArray:
    return jax.core.ShapedArray((0,), jnp.bool_, sharding=operand.sharding.update(spec=jax.P(None)))


def _lower_layout(context: mlir.LoweringRuleContext, operand: Any) -> list[Any]:
    (empty,) = mlir.lower_fun(_empty, multiple_results=False)(context, operand)
    return [_with_mark(empty) if _is_swapped(operand) else empty]


def _lower_mark(_: mlir.LoweringRuleContext, x: Any, layout: Any, is_active: bool) -> list[Any]:
    return [_with_mark(x) if is_active and is_marked(layout) else x]


def _batch_layout(operands: list[jax.Array], dims: list[int]) -> tuple[object, None]:
    (x,), (dim,) = operands, dims
    return layout_of(x) if dim < x.ndim - 2 else _empty(x), None


def _transpose_mark(cotangent: Any, _: object, layout: jax.Array, is_active: bool) -> list[Any]:
    is_zero = isinstance(cotangent, ad.Zero)
    return [None if is_zero else _mark.bind(cotangent, layout, is_active=not is_active), None]


_layout.def_impl(_empty)
_layout.def_abstract_eval(_layout_type)
mlir.register_lowering(_layout, _lower_layout, cacheable=False)
batching.primitive_batchers[_layout] = _batch_layout

_mark.def_impl(lambda x, layout, is_active: x)
_mark.def_abstract_eval(lambda x, layout, is_active: x)
mlir.register_lowering(_mark, _lower_mark, cacheable=False)
batching.primitive_batchers[_mark] = lambda xs, dims, **params: (_mark.bind(*xs, **params), dims[0])
ad.defjvp(_mark, lambda tangent, x, layout, **params: _mark.bind(tangent, layout, **params), None)
ad.primitive_transposes[_mark] = _transpose_mark
