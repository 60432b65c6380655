"""Traces a function again once `vmap` reaches it, with the mapped axis among its tokens.

JAX maps a `custom_vjp`'s backward pass as it is, so a shared weight would get one gradient for each
example, and then their sum. Here the mapped axis joins the tokens first, and one product sums all.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxgemm._arrays.node import Tree
from jaxgemm._primitives.bilinear import jvp_of

Arrays = list[jax.Array]
primitive, _reverse_only = Primitive("jaxgemm_deferred"), Primitive("jaxgemm_reverse_only")
_examples = Primitive("jaxgemm_examples")  # Its result is empty, and has the count in its shape.


# For each axis that `vmap` has put in front of the tokens, any Explicit mesh axes that split it.
Mapped = tuple[Hashable, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class _Call:
    function: Callable[..., object]
    static: tuple[object, ...]  # They must be hashable.
    tree: Any
    tokens: int  # So many leaves come before the shared ones.
    transposed: Callable[..., jax.Array | None] | None
    mapped: Mapped = ()

    def __repr__(self) -> str:
        return self.function.__name__

    def __call__(self, *leaves: jax.Array) -> Arrays:
        return jax.tree.leaves(
            self.function(self.mapped, *self.tree.unflatten(leaves), *self.static)
        )

    def bind(self, *leaves: jax.Array) -> Arrays:
        return primitive.bind(*leaves, call=self, jaxpr=jax.make_jaxpr(self)(*leaves))


def deferred(
    function: Callable[..., object],
    tokens: object,
    shared: object,
    *static: object,
    transposed: Callable[..., jax.Array | None] | None = None,
) -> Arrays:
    """The leaves of `function((), tokens, shared, *static)`, which closes over no array.

    The arrays in `tokens` may come with Mapped axes first, and then so must the results.
    A function that is linear in one such array may have a `transposed`, which gets the results'
    cotangents, None for zeros, in its place.
    """
    leaves, tree = jax.tree.flatten((tokens, shared))
    return _Call(function, static, tree, len(jax.tree.leaves(tokens)), transposed).bind(*leaves)


def reverse_only(arguments: Tree) -> Tree:
    """A `custom_vjp`'s arguments. Forward mode then raises with the fix, ahead of JAX's error."""
    return jax.tree.map(lambda x: _reverse_only.bind(x, is_tangent=False), arguments)


def examples_in(arrays: Sequence[object]) -> int:
    """How many examples the `vmap`s around the caller map over, as far as no `jit` hides them."""
    tracers = [x for x in arrays if isinstance(x, jax.core.Tracer)]
    return _examples.bind(*tracers, count=1).shape[1] if tracers else 1


def _batch_examples(axis: Any, arrays: Arrays, dims: Sequence[object], count: int) -> tuple:
    is_mapped = isinstance(axis.size, int) and any(dim is not None for dim in dims)
    return _examples.bind(*arrays, count=count * axis.size if is_mapped else count), None


def _run(*leaves: jax.Array, jaxpr: ClosedJaxpr, call: _Call) -> Arrays:
    return jaxpr_as_fun(jaxpr)(*leaves)


def _batch(
    axis: Any, leaves: Arrays, dims: Sequence[int | None], call: _Call, jaxpr: ClosedJaxpr
) -> tuple[Arrays, list[int | None]]:
    mesh_axis, count, results = axis.explicit_mesh_axis, call.tokens, len(jaxpr.out_avals)
    if all(dim is None for dim in dims):
        return primitive.bind(*leaves, call=call, jaxpr=jaxpr), [None] * results
    if any(dim is not None for dim in dims[count:]):
        return jax.vmap(call, tuple(dims), spmd_axis_name=axis.spmd_name)(*leaves), [0] * results
    pairs = zip(leaves[:count], dims, strict=False)
    tokens = (batching.bdim_at_front(x, dim, axis.size, mesh_axis=mesh_axis) for x, dim in pairs)
    wider = dataclasses.replace(call, mapped=(mesh_axis, *call.mapped))
    return wider.bind(*tokens, *leaves[count:]), [0] * results


def _jvp(leaves: Arrays, tangents: Arrays, call: _Call, **_: object) -> tuple[Arrays, Arrays]:
    moves = [None if isinstance(x, ad.Zero) else x for x in tangents]
    return jvp_of(lambda arrays: call(*arrays), list(leaves), cast(Arrays, moves))


def _transpose(cotangents: Arrays, *leaves: Any, call: _Call, **_: object) -> list[object]:
    if call.transposed:
        given = [None if isinstance(x, ad.Zero) else x for x in cotangents]
        dx = call.transposed(call.mapped, given, call.tree.unflatten(leaves)[1], *call.static)
        return [dx, *[None] * (len(leaves) - 1)]

    def function(linear: dict[int, jax.Array]) -> Arrays:
        return call(*(linear.get(i, x) for i, x in enumerate(leaves)))

    types = {i: x.aval for i, x in enumerate(leaves) if ad.is_undefined_primal(x)}
    (found,) = jax.linear_transpose(function, types)(list(map(ad.instantiate_zeros, cotangents)))
    return [found.get(i) for i in range(len(leaves))]


def _unless_tangent(x: Tree, is_tangent: bool) -> Tree:
    if is_tangent:
        raise TypeError(
            "A product with a recipe, or a fused `moe`, has no forward-mode derivative. Use "
            "`jax.grad` or `jax.vjp`. For `jvp`, `jacfwd` or a Hessian, leave out the recipe, and "
            "give `moe` its activation as a function."
        )
    return x


primitive.multiple_results = True
primitive.def_impl(_run)
primitive.def_abstract_eval(lambda *_, jaxpr, call: jaxpr.out_avals)
mlir.register_lowering(primitive, mlir.lower_fun(_run), cacheable=False)
batching.fancy_primitive_batchers[primitive] = _batch
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose

# Reverse mode transposes the tangent's equation away, and so only forward mode runs it.
_reverse_only.def_impl(_unless_tangent)
_reverse_only.def_abstract_eval(lambda x, is_tangent: x)
mlir.register_lowering(
    _reverse_only, lambda _, x, is_tangent: [_unless_tangent(x, is_tangent)], cacheable=False
)
batching.primitive_batchers[_reverse_only] = lambda xs, dims, is_tangent: (
    _reverse_only.bind(_unless_tangent(xs[0], is_tangent), is_tangent=False),
    dims[0],
)
ad.defjvp(_reverse_only, lambda tangent, _, **__: _reverse_only.bind(tangent, is_tangent=True))
ad.primitive_transposes[_reverse_only] = lambda cotangent, _, is_tangent: [cotangent]

_examples.def_impl(lambda *_, count: np.zeros((0, count), bool))
_examples.def_abstract_eval(lambda *_, count: jax.core.ShapedArray((0, count), np.bool_))
mlir.register_lowering(_examples, mlir.lower_fun(_examples.impl, multiple_results=False))
batching.fancy_primitive_batchers[_examples] = _batch_examples
ad.primitive_jvps[_examples] = lambda arrays, _, count: (
    out := _examples.bind(*arrays, count=count),
    ad.Zero(jax.typeof(out).to_tangent_aval()),
)
