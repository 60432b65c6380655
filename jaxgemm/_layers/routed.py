"""A product of rows and their experts' weights, in which each device routes only its own tokens.

On Auto axes XLA would sort all the tokens, and send their rows to and fro. Here every array keeps
the tokens' order, so the sort stays inside one device's share of one operation. Rows are
`[*tokens, features]`, or `[*tokens, k, features]` with one for each choice.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm._api import remat
from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.meshes import may_cut, mesh_of, varying_alike
from jaxgemm._layers.routing import Routing
from jaxgemm._primitives import grouped
from jaxgemm._primitives.bilinear import gradient_operands, summed_over_devices
from jaxgemm._primitives.conversions import quantizable, quantize
from jaxgemm._primitives.define import Operation
from jaxgemm._primitives.grouped_gradient import weights_gradient
from jaxgemm._primitives.quantized_product import Recipe
from jaxgemm._sharding.share import Share
from jaxgemm._sharding.splits import Signature
from jaxgemm._spec.axes import oriented
from jaxgemm._spec.precision import Precision

_EXPERT, _K, _N, _FIRST_MAP = -1, -2, -3, -4  # The axes of `experts` have labels from 0.


def routed_product(
    rows: jax.Array,
    w: jax.Array,
    experts: jax.Array,
    dtype: np.dtype,
    recipe: Recipe | None,
    precision: Precision,
) -> jax.Array:
    """A token's row gives one for each choice, and its choices' rows give their sum."""
    call = _Call(experts.ndim, dtype, recipe, precision)
    return _multiply(call, w.dtype, *varying_alike([rows, w, experts]))


@dataclasses.dataclass(frozen=True)
class _Call:
    rank: int  # Of `experts`.
    dtype: np.dtype
    recipe: Recipe | None
    precision: Precision
    is_nk: bool = False
    count: int | None = None  # Of experts. With it, two sets of rows give the weights' gradient.
    maps: tuple[tuple[int | None, ...], ...] = ()  # The `in_axes` of each `vmap` around it.

    def __call__(self, *operands: Any, **changes: Any) -> jax.Array:
        return _operation(*operands, out_sharding=None, call=dataclasses.replace(self, **changes))


def _forward(call: _Call, _: np.dtype, rows: jax.Array, w: Any, experts: jax.Array) -> Any:
    mesh, recipe = mesh_of([jax.typeof(w)]), call.recipe
    # Square blocks serve both passes, so those weights travel once, in 8 bits.
    block = recipe.weights.block_rows if recipe else 1
    if recipe and block > 1 and not any(may_cut(size, (), mesh, block) for size in w.shape[1:]):
        w = quantize(quantizable(w), recipe.weights, recipe.rounding, transposed=True)
    return call(rows, w, experts, is_nk=isinstance(w, Blocks)), (rows, w, experts)


def _backward(call: _Call, w_dtype: np.dtype, saved: Any, dy: jax.Array) -> Any:
    rows, w, experts = saved
    factors = gradient_operands(dy, w, rows.dtype, call.precision)
    dx = call(*factors, experts, is_nk=not isinstance(w, Blocks), dtype=rows.dtype)
    factors = gradient_operands(dy, rows, w_dtype, call.precision)
    return dx, call(*factors[::-1], experts, count=w.shape[0], dtype=w_dtype), None


_multiply = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0, 1))
_multiply.defvjp(_forward, _backward)


def _unmapped(call: _Call, a: jax.Array, b: Any, experts: jax.Array) -> jax.Array:
    *tokens, k = experts.shape
    routing = Routing.of(experts.reshape(math.prod(tokens), k), call.count or b.shape[0])
    sizes, recipe = routing.sizes[None], call.recipe
    options: dict[str, Any] = {"dtype": call.dtype, "precision": call.precision}

    def in_order(x: jax.Array) -> jax.Array:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return (rows[routing.choices] if x.ndim > call.rank else routing.spread(rows))[None]

    if call.count and recipe:
        return weights_gradient(
            in_order(a), in_order(b), sizes, recipe, out_sharding=None, **options
        )[0]
    if call.count:
        return grouped.product(in_order(a), in_order(b), sizes, **options)[0]
    rows: Any = in_order(a)
    w, is_nk = jax.tree.map(lambda leaf: leaf[None], b), call.is_nk
    if recipe:
        rows = quantize(quantizable(rows), recipe.activations, recipe.rounding, transposed=False)
    if recipe and not isinstance(w, Blocks):
        w, is_nk = quantize(quantizable(w), recipe.weights, recipe.rounding, not is_nk), True
    out = grouped.product(rows, w, sizes, rhs_is_nk=is_nk, **options)[0]
    if a.ndim > call.rank:
        return routing.collect(out).reshape(*tokens, out.shape[-1])
    return out[routing.rows].reshape(*experts.shape, out.shape[-1])


def _lower(*operands: Any, call: _Call, gpu: Any = None) -> jax.Array:
    return functools.reduce(jax.vmap, call.maps, functools.partial(_unmapped, call))(*operands)


def _signature(*operands: Any, call: _Call) -> Signature:
    def mapped(position: int | None) -> tuple[int, ...]:
        levels = reversed(range(len(call.maps)))
        return tuple(
            _FIRST_MAP - i for i in levels if position is None or call.maps[i][position] == 0
        )

    choices = tuple(range(call.rank))
    has_choices = operands[0].ndim - len(mapped(0)) > call.rank
    inward, outward = oriented((choices[:-1], choices), has_choices)
    weights, results = (_EXPERT, *oriented((_K, _N), call.is_nk)), (*outward, _N)
    second, out = oriented((weights, results), bool(call.count))
    own = (*inward, _K), second, choices
    labelled = [mapped(i) + labels for i, labels in enumerate(own)]
    # Many experts outweigh the tokens. Then those are gathered, and each device has some features.
    return Signature(labelled, [mapped(None) + out], detour=(choices, (_K, _N)))


def _result_type(*operands: Any, call: _Call) -> jax.ShapeDtypeStruct:
    labelled, (out,), _ = _signature(*operands, call=call)
    sizes = {_EXPERT: call.count}
    for x, labels in zip(operands, labelled, strict=True):
        sizes.update(zip(labels, x.shape, strict=True))
    return jax.ShapeDtypeStruct([sizes[label] for label in out], call.dtype)


def _on_share(
    lowering: Callable[..., jax.Array], share: Share, a: Any, b: Any, experts: Any, *, call: _Call
) -> jax.Array:
    count = call.count // share.count(_EXPERT) if call.count else b.shape[-3]
    own = experts - jnp.asarray(share.index(_EXPERT) * count, experts.dtype)

    def multiply(dtype: np.dtype) -> jax.Array:
        changed = dataclasses.replace(call, dtype=dtype, count=call.count and count)
        return lowering(a, b, own, call=changed)

    return summed_over_devices(multiply, share, call.dtype, call.precision, dtype=call.dtype)


def _batch(to_front: Any, operands: list[Any], dims: list[Any], *, call: _Call, **_: Any) -> Any:
    in_axes = tuple(0 if jax.tree.leaves(dim) else None for dim in dims)
    triples = zip(operands, dims, in_axes, strict=True)
    moved = (x if axis is None else to_front(x, dim) for x, dim, axis in triples)
    return call(*moved, maps=(*call.maps, in_axes))


_operation = Operation("routed_product", _result_type, _lower, _lower)
_operation.define_partitioning(_signature, _on_share)
_operation.define_batching(_batch)
_operation.forbid_differentiation("twice through `moe`")
remat.PRODUCTS.add(_operation.primitive)
