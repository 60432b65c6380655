"""Joining block-scaled arrays without decoding them. The result is exact, or this raises."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxgemm._arrays.blocks import Blocks, Leaf, array_module
from jaxgemm._arrays.meshes import not_reduced
from jaxgemm._arrays.nibbles import RUN, Layout
from jaxgemm._portable.dequantize import scales_as_float32
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import as_axis
from jaxgemm._spec.formats import F32, FORMATS, I8

_REQUANTIZE = "Join the dense arrays and quantize the result instead."


def concatenate(arrays: Sequence[ScaledArray], axis: int) -> ScaledArray:
    """Joins ScaledArrays along an existing axis, keeping every number as it is.

    Args:
        arrays: One or more, blocked along the same axis, whose shapes differ only along `axis`.
        axis: The axis to join them along.

    Returns:
        A ScaledArray with the largest blocks that hold all the parts: "fp8_128x128" becomes
            "fp8_1x128" where a seam would fall inside a block of rows. Joined rows of NVFP4 get
            a tensor scale each. The result is prepared if any part is.

    Raises:
        TypeError: If `arrays` is empty, or one of them is no ScaledArray.
        ValueError: If their shapes or blocked axes differ, or no one format holds them exactly,
            as when a seam falls inside a block of the blocked axis.

    Examples:
        >>> q = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
        >>> jaxgemm.concatenate([q, q], axis=0)
        ScaledArray('mxfp4', shape=(4, 64))
    """
    arrays = list(arrays)
    axis = _stored_axis(arrays, as_axis(axis))
    parts = _in_one_format([not_reduced(array._checked_blocks()) for array in arrays], axis)
    joins_columns = axis == parts[0].ndim - 1
    layout = max(part.layout for part in parts)
    cuts_run = joins_columns and any(part.shape[-1] % RUN for part in parts[:-1])
    parts = [part.with_layout(Layout.PLAIN if cuts_run else layout) for part in parts]

    joined = parts[-1].replace(
        values=_join([part.values for part in parts], axis),
        tensor_scale=_joined_tensor_scale(parts, axis),
        order=_joined_order(parts, axis),
    )
    if not (joins_columns and joined.format.block_cols is None):
        scales = _join([part.scales for part in parts], axis)
        joined = joined.replace(scales=scales, zero_points=_joined_zero_points(parts, axis))
    return ScaledArray._wrap(joined.with_layout(layout), arrays[0]._transposed)


def stack(arrays: Sequence[ScaledArray]) -> ScaledArray:
    """Joins ScaledArrays of one shape along a new first axis, keeping every number as it is.

    It makes the layers of a `scan`, or the experts of `moe`, from a checkpoint's matrices.

    Args:
        arrays: One or more, blocked along the same axis.

    Returns:
        A ScaledArray with one more axis.

    Raises:
        TypeError: If `arrays` is empty, or one of them is no ScaledArray.
        ValueError: If their shapes or blocked axes differ, or no one format holds them all.

    Examples:
        >>> q = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
        >>> jaxgemm.stack([q, q, q])
        ScaledArray('mxfp4', shape=(3, 2, 64))
    """
    arrays = list(arrays)
    if not arrays or not all(isinstance(array, ScaledArray) for array in arrays):
        kinds = [type(array).__name__ for array in arrays]
        raise TypeError(f"`stack` takes one or more ScaledArrays, not {kinds}.")
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"`stack` takes arrays of one shape, not {sorted(shapes)}.")
    return concatenate([array[None] for array in arrays], 0)._standing_for(arrays[0]._dense_dtype)


def _stored_axis(arrays: list[ScaledArray], axis: int) -> int:
    if not arrays or not all(isinstance(array, ScaledArray) for array in arrays):
        kinds = [type(array).__name__ for array in arrays]
        raise TypeError(f"`concatenate` takes one or more ScaledArrays, not {kinds}.")
    first = arrays[0]
    if not -first.ndim <= axis < first.ndim:
        raise ValueError(f"Axis {axis} is out of range for the shape {first.shape}.")
    axis %= first.ndim
    if len({(a.ndim, a.shape[:axis], a.shape[axis + 1 :]) for a in arrays}) > 1:
        raise ValueError(
            f"The shapes {[a.shape for a in arrays]} must agree on every axis but {axis}."
        )
    if any(array._transposed != first._transposed for array in arrays):
        raise ValueError(f"The arrays {arrays} are blocked along different axes. {_REQUANTIZE}")
    if first._transposed and axis >= first.ndim - 2:
        return 2 * first.ndim - 3 - axis
    return axis


def _in_one_format(parts: list[Blocks], axis: int) -> list[Blocks]:
    able = [x for x in FORMATS.values() if all(x.refines(part.format) for part in parts)]
    if not able:
        raise ValueError(f"The formats {[part.format for part in parts]} differ. {_REQUANTIZE}")
    able.sort(key=lambda x: (x.block_cols or math.inf, x.block_rows), reverse=True)
    sizes = [part.shape[axis] for part in parts]
    if axis == parts[0].ndim - 1:
        # Only a format with one scale a row may change to smaller blocks to fit a seam.
        of_rows = [x.scales for x in parts], [x.zero_points for x in parts]
        tried = able[:1] if able[0].block_cols else able[not all(map(_known_equal, of_rows)) :]
        able = [
            x for x in tried if not x.block_cols or not any(n % x.block_cols for n in sizes[:-1])
        ]
        if not able:
            raise ValueError(
                f"Along the blocked axis, every array but the last must hold whole blocks of "
                f"{tried[-1].block_cols}, but the sizes are {sizes}. {_REQUANTIZE}"
            )
    elif axis == parts[0].ndim - 2:
        able = [x for x in able if not any(n % x.block_rows for n in sizes[:-1])]
    parts = [part.with_format(able[0]) for part in parts]
    if len({part.scales.dtype for part in parts}) > 1:
        parts = [part.replace(scales=scales_as_float32(part.scales)) for part in parts]
    return parts


def _joined_zero_points(parts: list[Blocks], axis: int) -> Leaf | None:
    if all(part.zero_points is None for part in parts):
        return None
    zeros = [
        array_module(x.scales).zeros_like(x.scales, I8) if x.zero_points is None else x.zero_points
        for x in parts
    ]
    return _join(zeros, axis)


def _joined_order(parts: list[Blocks], axis: int) -> Leaf | None:
    if all(part.order is None for part in parts):
        return None
    ndim, cols = parts[0].ndim, parts[0].shape[-1]
    shapes = [(*part.shape[:-2], 1, cols) for part in parts]
    in_order = (np.broadcast_to(np.arange(cols, dtype=np.int32), shape) for shape in shapes)
    orders = [y if x.order is None else x.order for x, y in zip(parts, in_order, strict=True)]
    if axis < ndim - 1 and [order.shape for order in orders] == shapes:
        if axis < ndim - 2:
            return _join(orders, axis)
        if _known_equal(orders):
            return orders[0]
    raise ValueError(
        "Arrays whose columns are stored sorted by group (GPTQ's desc_act) join along leading "
        "axes, or along their rows if their orders are known to be equal, as outside `jit`. "
        f"{_REQUANTIZE}"
    )


def _joined_tensor_scale(parts: list[Blocks], axis: int) -> Leaf | None:
    if all(part.tensor_scale is None for part in parts):
        return None
    parts = [
        part.replace(tensor_scale=array_module(part.values).ones(part.shape[:-2], F32))
        if part.tensor_scale is None
        else part
        for part in parts
    ]
    ndim = parts[0].ndim
    if axis == ndim - 2 or any(part.has_row_tensor_scale for part in parts):
        parts = [part.with_row_tensor_scale() for part in parts]
    scales: list[Leaf] = [part.tensor_scale for part in parts]
    if axis < ndim - 1:
        return _join(scales, axis)
    if not _known_equal(scales):
        raise ValueError(
            "Along the blocked axis, nvfp4 arrays join only if their tensor scales are known to "
            f"be equal, but they are {scales}. {_REQUANTIZE}"
        )
    return scales[0]


def _known_equal(leaves: list[Leaf]) -> bool:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    return all(x is leaves[0] or (not traced and np.array_equal(x, leaves[0])) for x in leaves)


def _join(leaves: list[Leaf], axis: int) -> Leaf:
    return array_module(*leaves).concatenate(leaves, axis)
