"""A gated MLP in bf16 whose two products know of each other. It is for arrays on no mesh.

Alone, they share one call. Under differentiation, the hidden rows' tangent and its product are one
linear primitive, whose transpose is the product that takes in the gate's slopes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad

from jaxgemm._arrays.blocks import Operand
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.gating import Gating
from jaxgemm._arrays.layer_step import Kind, LayerStep
from jaxgemm._cuda import lower
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit.product import Arrays
from jaxgemm._primitives import epilogue as epilogue_rules
from jaxgemm._primitives import stepped
from jaxgemm._primitives.bilinear import gradient_operands, tangent_of, total
from jaxgemm._primitives.define import Operation
from jaxgemm._primitives.product import gate_tangents, product
from jaxgemm._sharding.share import Share
from jaxgemm._sharding.splits import Signature
from jaxgemm._spec.axes import Axes, Labels
from jaxgemm._spec.formats import BF16
from jaxgemm._spec.precision import Precision

_FIRST = "axes", "gate_labels", "step"  # The parameters of the gated product alone.


def mlp(first: Sequence[Any], down: Operand, epilogue: Epilogue, **params: Any) -> jax.Array:
    """`first` and the parameters are `stepped`'s, but for the last's `down_axes` and `dtype`.

    Both products give the hidden rows the same labels.
    """
    return _mlp(*first, down, epilogue, out_sharding=None, **params)


def _first(params: dict[str, Any]) -> dict[str, Any]:
    return {name: params[name] for name in (*_FIRST, "precision")} | {"dtype": BF16}


def _result_type(*operands: Any, down_axes: Axes, dtype: np.dtype, **params: Any) -> Any:
    hidden = params["axes"].out_shape(operands[0].shape, operands[1].shape)
    return jax.ShapeDtypeStruct(down_axes.out_shape(hidden, operands[-2].shape), dtype)


def _lowering(
    *operands: Any,
    gpu: Gpu | None = None,
    share: Share | None = None,
    down_axes: Axes,
    dtype: np.dtype,
    **params: Any,
) -> jax.Array:
    first, (down, epilogue), own = operands[:-2], operands[-2:], _first(params)
    later = {"axes": down_axes, "dtype": dtype, "precision": params["precision"]}
    if gpu and not (share and share.summed):
        then = Arrays(stepped.result_types(*first, **own)[0], down, epilogue.or_none())
        if (out := lower.chain(first, own, then, gpu, **later)) is not None:
            return out
    (hidden,) = stepped.lowering(*first, gpu=gpu, **own)
    return stepped.plain_product(hidden, down, epilogue, gpu=gpu, share=share, **later)


def _signature(*operands: Any, down_axes: Axes, **params: Any) -> Signature:
    """The activation needs whole sums, so the first products' summed axis has no label."""
    labels = stepped.labels_of(*operands[:-2], **params)
    whole: Any = [tuple(None if x in params["axes"].summed else x for x in own) for own in labels]
    return Signature([*whole, down_axes.rhs, down_axes.out], [down_axes.out])


def _transposed(position: int, order: Labels, *, down_axes: Axes, **params: Any) -> Any:
    if position < 5:
        return stepped.transposed(position, order, **params)
    return {"down_axes": down_axes._replace(rhs=tuple(down_axes.rhs[axis] for axis in order))}


def _with_mapped(
    to_front: Callable[..., Any], weight: Operand, dims: Any, axes: Axes, mapped: int
) -> tuple[Operand, Axes]:
    """For a product whose rows are mapped."""
    front = (mapped,) * bool(jax.tree.leaves(dims))
    axes = Axes((mapped, *axes.lhs), front + axes.rhs, (mapped, *axes.out))
    return to_front(weight, dims) if front else weight, axes


def _batch(
    to_front: Callable[..., Any],
    operands: list[Any],
    dims: list[Any],
    *,
    down_axes: Axes,
    **params: Any,
) -> jax.Array:
    mapped, own = (
        max(params["axes"].unused_label(), down_axes.unused_label()),
        {x: params[x] for x in _FIRST},
    )
    first, own = stepped.batched(to_front, operands[:-2], dims[:-2], mapped, **own)
    down, down_axes = _with_mapped(to_front, operands[-2], dims[-2], down_axes, mapped)
    epilogue = epilogue_rules.batched(to_front, operands[-1], dims[-1])
    return _mlp(*first, down, epilogue, down_axes=down_axes, **params | own)


def _jvp(
    operands: list[Any], tangents: list[Any], *, down_axes: Axes, dtype: np.dtype, **params: Any
) -> Any:
    own, precision = _first(params), params["precision"]
    step = own.pop("step")
    hidden, g, u = stepped.stepped(
        *operands[:-2], step=dataclasses.replace(step, keeps=True), **own
    )

    def multiply(lhs: Operand, rhs: Operand, epilogue: Epilogue, **more: Any) -> jax.Array:
        return product(lhs, rhs, epilogue=epilogue, precision=precision, **more)

    last = functools.partial(multiply, hidden, axes=down_axes, dtype=dtype)
    terms = [tangent_of(last, operands[-2:], tangents[-2:])]
    if jax.tree.leaves(tangents[:-2]):
        del own["precision"]
        dg, du = gate_tangents(multiply, operands, tangents, u, **own)
        later = {"axes": down_axes, "gating": step.gating, "dtype": dtype, "precision": precision}
        terms.append(_tangent(dg, operands[-2], du, g, u, out_sharding=None, **later))
    return last(*operands[-2:]), total(terms)


_mlp = Operation("mlp", _result_type, _lowering, _lowering)
_mlp.define_partitioning(_signature, stepped.with_share)
_mlp.define_transposed_operands(_transposed)
_mlp.define_batching(_batch)
_mlp.define_jvp(_jvp)


def _tangent_product(
    multiply: Callable[..., jax.Array],
    dg: jax.Array,
    down: Operand,
    du: jax.Array,
    g: jax.Array,
    u: jax.Array,
    *,
    gating: Gating,
    **params: Any,
) -> jax.Array:
    return multiply(gating.tangent(g, u, dg, du), down, **params)


def _lower_tangent(
    *operands: Any, gpu: Gpu | None = None, share: Share | None = None, **params: Any
) -> jax.Array:
    multiply = functools.partial(stepped.plain_product, epilogue=Epilogue(), gpu=gpu, share=share)
    return _tangent_product(multiply, *operands, **params)


def _tangent_type(dg: Any, down: Any, *_: Any, axes: Axes, dtype: np.dtype, **__: Any) -> Any:
    return jax.ShapeDtypeStruct(axes.out_shape(dg.shape, down.shape), dtype)


def _tangent_signature(*_: Any, axes: Axes, **__: Any) -> Signature:
    return Signature([axes.lhs, axes.rhs, *[axes.lhs] * 3], [axes.out])


def _batch_tangent(
    to_front: Callable[..., Any], operands: list[Any], dims: list[Any], *, axes: Axes, **params: Any
) -> jax.Array:
    down, axes = _with_mapped(to_front, operands[1], dims[1], axes, axes.unused_label())
    dg, du, g, u = (to_front(operands[i], dims[i]) for i in (0, 2, 3, 4))
    return _tangent(dg, down, du, g, u, axes=axes, **params)


def _tangent_jvp(operands: list[Any], tangents: list[Any], **params: Any) -> Any:
    composed = functools.partial(_tangent_product, product, **params)
    return composed(*operands), tangent_of(composed, operands, tangents)


def _transpose_tangent(
    cotangent: jax.Array,
    operands: list[Any],
    *,
    axes: Axes,
    gating: Gating,
    precision: Precision,
    **_: Any,
) -> dict[int, jax.Array]:
    _, down, _, g, u = operands
    of_u, of_g = stepped.stepped(
        *gradient_operands(cotangent, down, BF16, precision),
        *(Epilogue(), Epilogue(c=g), Epilogue(c=u)),
        axes=Axes(axes.out, axes.rhs, axes.lhs),
        step=LayerStep(Kind.SLOPE, gating),
        dtype=BF16,
        precision=precision,
    )
    return {i: x for i, x in ((0, of_g), (2, of_u)) if ad.is_undefined_primal(operands[i])}


_tangent = Operation("mlp_tangent", _tangent_type, _lower_tangent, _lower_tangent)
_tangent.define_partitioning(_tangent_signature, stepped.with_share)
_tangent.define_batching(_batch_tangent)
_tangent.define_jvp(_tangent_jvp)
_tangent.define_transpose(_transpose_tangent)
