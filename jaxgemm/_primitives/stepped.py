"""A product with a LayerStep: several results, and for a gate two weights.

Where no kernel fuses the step, or devices must first add up their sums, plain products stand in.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks, Operand
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._arrays.layer_step import Kind, LayerStep
from jaxgemm._cuda import lower
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit import conversions as cuda
from jaxgemm._portable import product as portable_product
from jaxgemm._portable import quantize as portable
from jaxgemm._primitives import epilogue as epilogue_rules
from jaxgemm._primitives.bilinear import on_share, result_sharding
from jaxgemm._primitives.define import Operation
from jaxgemm._sharding.share import Share
from jaxgemm._sharding.splits import Signature
from jaxgemm._spec.axes import Axes, Labels
from jaxgemm._spec.formats import F32, FP8_ROWS
from jaxgemm._spec.precision import Precision


def stepped(
    lhs: Operand,
    rhs: Operand,
    epilogue: Epilogue,
    *more: Any,
    axes: Axes,
    step: LayerStep,
    dtype: np.dtype,
    precision: Precision,
    gate_labels: Labels | None = None,
    out_sharding: Any = None,
) -> tuple[Any, ...]:
    """See `Kind` for `more`, and for the results. Each is split as the product would be."""
    terms = jax.tree.leaves([x for x in (epilogue, *more) if isinstance(x, Epilogue)])
    labelled = [(lhs, axes.lhs), (rhs, axes.rhs), *((term, axes.out) for term in terms)]
    sharding = result_sharding(labelled, axes.out, out_sharding)
    operands = (
        epilogue_rules.placed(x, sharding) if isinstance(x, Epilogue) else x
        for x in (lhs, rhs, epilogue, *more)
    )
    return operation(
        *operands,
        out_sharding=sharding and (sharding,) * (1 + len(step.more_results)),
        axes=axes,
        gate_labels=gate_labels or axes.rhs,
        step=step,
        dtype=dtype,
        precision=precision,
    )


def result_types(
    lhs: Any, rhs: Any, *_: Any, axes: Axes, step: LayerStep, dtype: np.dtype, **__: Any
) -> tuple[Any, ...]:
    first: Any = jax.ShapeDtypeStruct(axes.out_shape(lhs.shape, rhs.shape), dtype)
    more = (first,) * len(step.more_results)
    if step.rounding:
        scales = jax.ShapeDtypeStruct(FP8_ROWS.scales_shape(first.shape), F32)
        first = Blocks(first.update(dtype=FP8_ROWS.element), scales, None, FP8_ROWS)
    return first, *more


def labels_of(
    *operands: Any, axes: Axes, gate_labels: Labels, step: LayerStep, **_: Any
) -> list[Labels]:
    more = [axes.out if isinstance(x, Epilogue) else gate_labels for x in operands[2:]]
    if step.kind is Kind.PAIR:
        more[1] = axes.lhs
    return [axes.lhs, axes.rhs, *more]


def _signature(*operands: Any, step: LayerStep, **params: Any) -> Signature:
    results = [params["axes"].out] * (1 + len(step.more_results))
    return Signature(labels_of(*operands, step=step, **params), results)


def plain_product(
    lhs: Operand,
    rhs: Operand,
    epilogue: Epilogue,
    *,
    gpu: Gpu | None,
    share: Share | None,
    **params: Any,
) -> jax.Array:
    """On a GPU, or portably."""
    lowering: Any = (
        functools.partial(lower.product, gpu=gpu, kernel=None) if gpu else portable_product.product
    )
    operands = lhs, rhs, *filter(None, [epilogue.or_none()])
    return (
        on_share(lowering, share, *operands, **params) if share else lowering(*operands, **params)
    )


def lowering(
    *operands: Any,
    gpu: Gpu | None = None,
    share: Share | None = None,
    precision: Precision,
    step: LayerStep,
    spares_c: bool = False,  # No kernel with a step adds in place.
    **params: Any,
) -> tuple[Any, ...]:
    fuse = functools.partial(lower.with_step, precision=precision, step=step, **params)
    if gpu and not (share and share.summed) and (fused := fuse(*operands, gpu=gpu)):
        return fused
    options = {"precision": precision, "rounded_to": params["dtype"]}
    multiply = functools.partial(plain_product, gpu=gpu, share=share, **options)
    quantize = functools.partial(cuda.quantize, gpu=gpu) if gpu else portable.quantize
    return step.composed(multiply, quantize, *operands, **params)


def with_share(lowering: Callable[..., Any], share: Share, *operands: Any, **params: Any) -> Any:
    return lowering(*operands, share=share, **params)


def transposed(
    position: int, order: Labels, *, axes: Axes, gate_labels: Labels, step: LayerStep, **_: Any
) -> Any:
    if step.kind is Kind.PAIR:  # Its twins must stay alike.
        return None
    labels = tuple((axes.lhs, axes.rhs, (), gate_labels)[position][axis] for axis in order)
    if position == 3:
        return {"gate_labels": labels}
    return {"axes": axes._replace(rhs=labels) if position else axes._replace(lhs=labels)}


def batched(
    to_front: Callable[..., Any],
    operands: list[Any],
    dims: list[Any],
    mapped: int,
    *,
    axes: Axes,
    gate_labels: Labels,
    step: LayerStep,
) -> tuple[list[Any], dict[str, Any]]:
    """The operands and their labels, for a result that has gained the leading axis `mapped`."""
    rows = (0, 3) if step.kind is Kind.PAIR else (0,)
    weights = {Kind.GATE: (1, 3), Kind.PAIR: (1, 4)}.get(step.kind, (1,))
    of_weights = bool(jax.tree.leaves([dims[i] for i in weights]))
    of_rows = bool(jax.tree.leaves([dims[i] for i in rows])) or not of_weights
    moves = dict.fromkeys(rows, of_rows) | dict.fromkeys(weights, of_weights)
    moves |= dict.fromkeys((3, 4), True) if step.kind is Kind.SLOPE else {}
    operands = [
        (to_front(x, dim) if moves[i] else x)
        if i in moves
        else epilogue_rules.batched(to_front, x, dim)
        for i, (x, dim) in enumerate(zip(operands, dims, strict=True))
    ]
    front = (mapped,) * of_rows, (mapped,) * of_weights
    axes = Axes(front[0] + axes.lhs, front[1] + axes.rhs, (mapped, *axes.out))
    return operands, {"axes": axes, "gate_labels": front[1] + gate_labels, "step": step}


def _batch(
    to_front: Callable[..., Any],
    operands: list[Any],
    dims: list[Any],
    *,
    dtype: np.dtype,
    precision: Precision,
    out_sharding: Any,
    **params: Any,
) -> tuple[Any, ...]:
    operands, params = batched(to_front, operands, dims, params["axes"].unused_label(), **params)
    sharding = out_sharding and out_sharding[0]
    return stepped(*operands, dtype=dtype, precision=precision, out_sharding=sharding, **params)


operation = Operation("stepped_product", result_types, lowering, lowering)
operation.define_partitioning(_signature, with_share)
operation.define_transposed_operands(transposed)
operation.define_batching(_batch)
