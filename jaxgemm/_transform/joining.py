"""Concatenates quantized weights along any of their axes, and makes parameters of them again."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxgemm._scaled.array import ScaledArray
from jaxgemm._scaled.concatenate import concatenate
from jaxgemm._transform.packing import Packed, Packing
from jaxgemm._transform.quantized import Quantized
from jaxgemm._transform.view import Part, Unsupported, View, regrouped


def as_parameter(weight: Quantized, packing: Packing | None = None) -> ScaledArray | Packed:
    """It is wrapped only where a ScaledArray or its `.mT` does not have its axes."""
    own = packing or _packing_of(weight)
    q = _stored(weight, own)._standing_for(weight.dtype)
    if packing or (own.out_axes, own.in_axes) not in (((-2,), (-1,)), ((-1,), (-2,))):
        return Packed(q, own)
    return q if own.in_axes == (-1,) else q.mT


def joined(weights: Sequence[Quantized], axis: int) -> Quantized:
    # An axis of size 1 does not show whether it is summed, so the longest weight decides.
    model = max(weights, key=lambda x: x.view.shape[axis])
    packing, axis = _packing_of(model), axis - len(model.view.axes)
    out_axes, in_axes = sorted(packing.out_axes, key=lambda x: x != axis), packing.in_axes
    if axis in in_axes[1:]:
        raise Unsupported("that would interleave the columns, which share scales")
    parts = [_stored(x, Packing.of(x.view.shape, out_axes, in_axes)) for x in weights]
    shape = list(model.view.shape)
    shape[axis] = sum(x.view.shape[axis] for x in weights)
    packing = Packing.of(shape, out_axes, in_axes)
    leading = packing.stored_order(len(shape)).index(axis % len(shape))
    q = _concatenated(parts, -1 if axis in in_axes else -2 if axis in out_axes else leading)
    assert model.parameter
    return Quantized.of(Packed(q, packing), dataclasses.replace(model.parameter, dtype=model.dtype))


def _concatenated(parts: Sequence[ScaledArray], axis: int) -> ScaledArray:
    try:
        return parts[0] if len(parts) == 1 else concatenate(parts, axis)
    except ValueError as error:
        raise Unsupported(str(error).rstrip(".")) from None


def _packing_of(weight: Quantized) -> Packing:
    """The axes that have parts of the stored rows, and those that have parts of the columns."""
    axes, ndim = weight.view.axes, weight.stored.ndim

    def having(stored_axis: int) -> list[int]:
        own = (i - len(axes) for i, x in enumerate(axes) if stored_axis in [p.axis for p in x])
        return sorted(own, key=lambda i: -max(p.stride for p in axes[i] if p.axis == stored_axis))

    out_axes, in_axes = having(ndim - 2), having(ndim - 1)
    single = (i for i in range(-1, -len(axes) - 1, -1) if not axes[i])
    in_axes = in_axes or [next(single, -1)]
    return Packing.of(weight.view.shape, out_axes or list(single)[:1], in_axes)


def _stored(weight: Quantized, packing: Packing) -> ScaledArray:
    """The `[..., out, in]` array of that packing. The columns stay as they are."""
    q, view = weight.stored, weight.view
    order = packing.stored_order(len(view.axes))[: -len(packing.out_axes + packing.in_axes)]
    leading = [view.axes[axis] for axis in order]
    rows, cols = (view.transposed(x).flattened() for x in (packing.out_axes, packing.in_axes))
    if cols != View.of(q.shape).axes[-1]:
        raise Unsupported("its columns, which share scales, are reordered or merged with its rows")
    if any(part.axis >= q.ndim - 2 for parts in leading for part in parts):
        raise Unsupported(f"its rows or columns would be leading axes of {view.shape}")
    rows = tuple(part for axis in packing.out_axes for part in view.axes[axis])
    # Leading axes that have joined the rows come last, and their matrices are then concatenated.
    matrices = tuple(part for part in rows if part.axis < q.ndim - 2)
    old, new = list(map(view.parts_of, range(q.ndim - 2))), [matrices, *leading]
    sizes = {part: part.size for parts in view.axes for part in parts}

    def rearranged(leaf: jax.Array) -> jax.Array:
        rest = {Part(-1, axis, n): n for axis, n in enumerate(leaf.shape[len(old) :])}
        return regrouped(leaf, [*old, *zip(rest)], [*new, *zip(rest)], sizes | rest)

    if matrices:
        q = _concatenated(list(jax.tree.map(rearranged, q)), -2)
    elif old != (new := leading):
        q = jax.tree.map(rearranged, q)
    count = math.prod(part.size for part in rows)
    index = regrouped(np.arange(count), [matrices + view.parts_of(len(old))], [rows], sizes)  # type: ignore[arg-type]
    return q if (index == np.arange(count)).all() else q[..., index, :]
