"""Runs a part of a function as one Series where a GPU can chain it, and otherwise as it was.

The primitive holds both forms as jaxprs. `vmap` maps both, and a derivative sees only the second.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxgemm._cuda import lower
from jaxgemm._primitives import product
from jaxgemm._primitives.bilinear import jvp_of
from jaxgemm._primitives.define import Operation, Sharding, ToFront, is_mapped, op_of
from jaxgemm._program.norm import Norm
from jaxgemm._program.op import Op, Outputs, in_plain_jax
from jaxgemm._program.product import Chain, Product
from jaxgemm._program.series import MOST_ROWS, Earlier, Series, is_earlier
from jaxgemm._program.steps.gate import Gate
from jaxgemm._spec.jax_probes import partitioned_devices

Arrays = list[jax.Array]
Function = Callable[..., Sequence[jax.Array]]
primitive = Primitive("jaxgemm_chained")
# These may leave every element in its place. Each has the parameter that could reorder its axes.
_ORDERS = {
    "broadcast_in_dim": "broadcast_dimensions",
    "convert_element_type": "",
    "reshape": "dimensions",
    "squeeze": "",
    "transpose": "permutation",
}


class _NoSeries(Exception):
    """Something other than a reshape lies between two links."""


class _Moved(NamedTuple):
    """A link's result after equations that XLA must run, and so no other link can read."""

    source: Earlier
    equations: tuple[JaxprEqn, ...] = ()


def chained(links: Function, apart: Function, *arrays: jax.Array) -> Arrays:
    """`apart(*arrays)`, which `links` computes too, with only products, norms and reshapes."""
    jaxprs = {"links": jax.make_jaxpr(links)(*arrays), "apart": jax.make_jaxpr(apart)(*arrays)}
    return primitive.bind(*arrays, **jaxprs)


def is_on_one_device(aval: jax.core.ShapedArray) -> bool:
    """A mesh of one device counts if its axes are Auto. Others show in types, which links drop."""
    mesh = aval.sharding.mesh
    return mesh.empty or (mesh.size == 1 and mesh.are_all_axes_auto)


def norm(op: Norm) -> jax.Array:
    """This is for the `links` of `chained`."""
    return _operation(op)[0]


def _series_of(links: ClosedJaxpr, arrays: Sequence[jax.Array]) -> tuple[Series, list[_Moved]]:
    """The Series, and what is left to do to each of its results.

    It evaluates all that needs no link's result, such as a change of a weight's shape.
    """
    found: list[Op[Outputs]] = []

    def record(op: Op[Outputs]) -> Outputs:
        if isinstance(op, Chain) or _is_an_epilogue(op):
            return op.expand(record)  # type: ignore[arg-type]
        found.append(op)
        return Earlier.results(len(found) - 1, op.outputs)

    held: dict[Any, Any] = dict(zip(links.jaxpr.constvars, links.consts, strict=True))
    held |= dict(zip(links.jaxpr.invars, arrays, strict=True))

    def value(x: Any) -> Any:
        return jnp.asarray(x.val, cast(Any, x.aval).dtype) if isinstance(x, Literal) else held[x]

    for equation in links.jaxpr.eqns:
        operands, own = list(map(value, equation.invars)), equation.primitive
        if own in _LINKS and not any(isinstance(x, _Moved) for x in operands):
            results = jax.tree.leaves(record(op_of(operands, **equation.params)), is_earlier)
        elif any(isinstance(x, Earlier | _Moved) for x in operands):
            results = [_after(equation, operands[0])]
        else:
            results = _bind(equation, *operands)
        held.update(zip(equation.outvars, results, strict=True))
    results = [_Moved(x) if is_earlier(x) else x for x in map(value, links.jaxpr.outvars)]
    if not all(isinstance(x, _Moved) for x in results):
        raise _NoSeries
    return Series(tuple(found), tuple(x.source for x in results)), results


def _bind(equation: JaxprEqn, *operands: jax.Array) -> Arrays:
    own = equation.primitive
    results = own.bind(*operands, **own.get_bind_params(equation.params))
    return results if own.multiple_results else [results]


def _is_an_epilogue(op: Op) -> bool:
    """With few rows, that is the form in which kernels run the activation of an ungated layer."""
    step = op.steps[0] if isinstance(op, Product) and len(op.steps) == 1 else None
    return isinstance(step, Gate) and not step.gating.has_gate


def _after(equation: JaxprEqn, x: Earlier | _Moved) -> Earlier | _Moved:
    if (name := equation.primitive.name) not in _ORDERS:
        raise _NoSeries
    if isinstance(x, _Moved):
        return _Moved(x.source, (*x.equations, equation))
    out, order = cast(Any, equation.outvars[0].aval), equation.params.get(_ORDERS[name]) or ()
    if name == "broadcast_in_dim":
        order = np.argsort(order).tolist()
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved != sorted(moved) or (out.size, out.dtype) != (math.prod(x.shape), x.dtype):
        return _Moved(x, (equation,))
    return x.replace(shape=out.shape)


def run_apart(*arrays: jax.Array, links: ClosedJaxpr, apart: ClosedJaxpr) -> Arrays:
    return jaxpr_as_fun(apart)(*arrays)


def run_chained(*arrays: jax.Array, links: ClosedJaxpr, apart: ClosedJaxpr) -> Arrays:
    try:
        series, moves = _series_of(links, arrays)
    except _NoSeries:
        return jaxpr_as_fun(apart)(*arrays)
    if not lower.is_one_call(series):
        return jaxpr_as_fun(apart)(*arrays)
    return [
        functools.reduce(lambda x, equation: _bind(equation, x)[0], moved.equations, result)
        for moved, result in zip(moves, _operation(series), strict=True)
    ]


def _lower(for_cuda: bool, context: mlir.LoweringRuleContext, *args: Any, **jaxprs: Any) -> Any:
    run = run_chained if for_cuda and partitioned_devices(context) == 1 else run_apart
    return mlir.lower_fun(run)(context, *args, **jaxprs)


def _batch(
    axis: Any, arrays: Arrays, dims: Sequence[int | None], links: ClosedJaxpr, apart: ClosedJaxpr
) -> tuple[Arrays, list[int | None]]:
    out_dims = _mapped_results(apart, dims)
    if all(dim is None for dim in dims):
        return primitive.bind(*arrays, links=links, apart=apart), out_dims
    mapped = [
        jax.vmap(jaxpr_as_fun(x), tuple(dims), out_dims, spmd_axis_name=axis.spmd_name)
        for x in (links, apart)
    ]
    is_on_mesh = axis.spmd_name or not all(is_on_one_device(jax.typeof(x)) for x in arrays)
    if is_on_mesh or not isinstance(axis.size, int) or not 0 < axis.size <= MOST_ROWS:
        return mapped[1](*arrays), out_dims
    return chained(mapped[0], mapped[1], *arrays), out_dims


def _mapped_results(closed: ClosedJaxpr, dims: Sequence[int | None]) -> list[int | None]:
    """A result that reads nothing mapped stays unmapped, and so does a cache that it goes into."""
    mapped = {id(x) for x, dim in zip(closed.jaxpr.invars, dims, strict=True) if dim is not None}
    for equation in closed.jaxpr.eqns:
        if not mapped.isdisjoint(map(id, equation.invars)):
            mapped.update(map(id, equation.outvars))
    return [0 if id(x) in mapped else None for x in closed.jaxpr.outvars]


def _jvp(
    arrays: Arrays, tangents: Arrays, apart: ClosedJaxpr, **_: object
) -> tuple[Arrays, Arrays]:
    moves = [None if isinstance(x, ad.Zero) else x for x in tangents]
    return jvp_of(lambda own: jaxpr_as_fun(apart)(*own), list(arrays), cast(Arrays, moves))


def _batch_norm(to_front: ToFront, op: Norm | Series, dims: Any, _: Sharding) -> object:
    """A Series is bound only as it is lowered, after any `vmap`."""
    assert isinstance(op, Norm)
    if is_mapped((dims.gain, dims.bias)):
        return jax.vmap(in_plain_jax)(to_front(op, dims))
    return norm(op.replace(x=to_front(op.x, dims.x)))


_operation = Operation[Norm | Series]("link", _batch_norm, "a link of a chain")
_LINKS = product.plain.primitive, product.block.primitive, _operation.primitive

primitive.multiple_results = True
primitive.def_impl(run_apart)
primitive.def_abstract_eval(lambda *_, links, apart: apart.out_avals)
mlir.register_lowering(primitive, functools.partial(_lower, False), cacheable=False)
mlir.register_lowering(primitive, functools.partial(_lower, True), "cuda", cacheable=False)
batching.fancy_primitive_batchers[primitive] = _batch
ad.primitive_jvps[primitive] = _jvp
