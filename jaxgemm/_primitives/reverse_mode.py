"""Gives every derivative to a function that has only first derivatives, in reverse mode.

`accelerate` must not take `jvp` or a Hessian away from a function whose loss it fuses. So the fused
loss serves its own gradient, and an equal function of plain operations serves all the rest.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgemm._primitives.bilinear import jvp_of

Arrays = list[jax.Array]
Function = Callable[..., Arrays]


def fast_in_reverse_mode(fast: Function, plain: Function, *args: object) -> Arrays:
    """Runs `fast`, of whose results only the first has a derivative.

    `plain` gives that one result too, and the derivatives that `fast` lacks.
    """
    leaves, tree = jax.tree.flatten(args)

    def flat(function: Function) -> Function:
        return lambda *leaves: function(*jax.tree.unflatten(tree, leaves))

    return _call.bind(*leaves, function=flat(fast), plain=flat(plain))


def _primitive(name: str) -> Primitive:
    """It runs its `function`."""

    def run(*arrays: jax.Array, function: Function, **_: object) -> Arrays:
        return function(*arrays)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_abstract_eval(
        lambda *types, function, **_: jax.make_jaxpr(function)(*types).out_avals
    )
    mlir.register_lowering(primitive, mlir.lower_fun(run), cacheable=False)
    return primitive


def _mapped(function: Function, axis: Any, dims: Sequence[int | None]) -> Function:
    return jax.vmap(function, tuple(dims), axis_size=axis.size)


def _batch(axis: Any, arrays: Arrays, dims: Sequence[int | None], **functions: Function) -> tuple:
    """All are mapped before they are differentiated, so that a shared weight has one gradient."""
    is_mapped = any(dim is not None for dim in dims)
    mapped = {name: _mapped(x, axis, dims) if is_mapped else x for name, x in functions.items()}
    results = _call.bind(*arrays, **mapped)
    return results, [0 if is_mapped else None] * len(results)


def _jvp(arrays: Arrays, tangents: Arrays, *, function: Function, plain: Function) -> tuple:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def along(whole: Function, arrays: Arrays) -> Callable[[Arrays], Arrays]:
        return lambda some: whole(
            *(dict(enumerate(arrays)) | dict(zip(moving, some, strict=True))).values()
        )

    def first_and_others(some: Arrays) -> tuple[Arrays, Arrays]:
        first, *others = along(function, constants)(some)
        return [first], others

    constants = lax.stop_gradient(list(arrays))
    first, pullback, others = jax.vjp(
        first_and_others, [constants[i] for i in moving], has_aux=True
    )
    known, tree = jax.tree.flatten((list(arrays), pullback))

    def linear(*operands: jax.Array) -> Arrays:
        arrays, moves = list(operands[: len(tangents)]), list(operands[len(known) :])
        return jax.jvp(along(plain, arrays), ([arrays[i] for i in moving],), (moves,))[1]

    def plain_gradients(arrays: Arrays, cotangents: Arrays) -> Arrays:
        return jax.vjp(along(plain, arrays), [arrays[i] for i in moving])[1](cotangents)[0]

    def transposed(cotangents: Arrays, *operands: jax.Array) -> list[jax.Array | None]:
        arrays, pullback = jax.tree.unflatten(tree, operands[: len(known)])
        (gradients,) = pullback(lax.stop_gradient(cotangents))
        return [*[None] * len(known), *_derived_as(plain_gradients, gradients, arrays, cotangents)]

    moves = _tangent.bind(
        *known, *(tangents[i] for i in moving), function=linear, transposed=transposed
    )
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in others]
    return [*_derived_as(plain, first, *arrays), *others], [*moves, *zeros]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _derived_as(function: Function, results: Arrays, *args: object) -> Arrays:
    """`results`, which equal `function(*args)`, with that function's derivative."""
    return results


@functools.partial(_derived_as.defjvp, symbolic_zeros=True)
def _derivative(function: Function, primals: tuple, tangents: tuple) -> tuple[Arrays, Arrays]:
    return _derived_as(function, *primals), _jvp_through(function, primals[1:], tangents[1:])[1]


def _jvp_through(function: Function, args: Sequence[object], tangents: Sequence[object]) -> Any:
    def is_zero(x: object) -> bool:
        return isinstance(x, ad.Zero | jax.custom_derivatives.SymbolicZero)

    moves = jax.tree.map(lambda x: None if is_zero(x) else x, list(tangents), is_leaf=is_zero)
    return jvp_of(lambda args: function(*args), list(args), moves)


def _transpose(cotangents: Arrays, *operands: jax.Array, transposed: Callable, **_: object) -> list:
    is_zero = isinstance(cotangents[0], ad.Zero)
    return [None] * len(operands) if is_zero else transposed(list(cotangents), *operands)


_call, _tangent = _primitive("jaxgemm_reverse_mode"), _primitive("jaxgemm_reverse_mode_tangent")
batching.fancy_primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
batching.fancy_primitive_batchers[_tangent] = lambda axis, arrays, dims, function, **_: (
    _mapped(function, axis, dims)(*arrays),
    [0],
)
ad.primitive_jvps[_tangent] = lambda arrays, moves, function, **_: _jvp_through(
    function, arrays, moves
)
ad.primitive_transposes[_tangent] = _transpose
