"""Joining block-scaled arrays without decoding them. The result is exact, or this raises."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxgemm._blocks import Blocks, Leaf, array_module
from jaxgemm._formats import F32
from jaxgemm._nibbles import RUN
from jaxgemm._portable.dequantize import scales_as_float32
from jaxgemm._scaled_array import ScaledArray

_REQUANTIZE = "Join the dense arrays and quantize the result instead."


def concatenate(arrays: Sequence[ScaledArray], axis: int) -> ScaledArray:
    """Joins ScaledArrays along an existing axis, keeping every number as it is.

    "fp8_128x128" becomes "fp8_1x128" where a seam would fall inside a block of rows, and NVFP4's
    tensor scale becomes one a row. A seam inside a block of the blocked axis raises. The
    result is prepared if any part is.
    """
    arrays = list(arrays)
    axis = _stored_axis(arrays, axis)
    parts = [array._checked_blocks() for array in arrays]
    ndim = parts[0].ndim
    parts = _in_one_format(parts, joins_rows=axis == ndim - 2)

    if axis == ndim - 1:
        block = parts[0].format.block_cols
        if any(part.shape[-1] % block for part in parts[:-1]):
            raise ValueError(
                f"Along the blocked axis, every array but the last must hold whole blocks of "
                f"{block}, but the sizes are {[part.shape[-1] for part in parts]}. {_REQUANTIZE}"
            )
    prepared = any(part.prepared for part in parts)
    cuts_run = axis == ndim - 1 and any(part.shape[-1] % RUN for part in parts[:-1])
    parts = [part.with_layout(prepared=prepared and not cuts_run) for part in parts]
    joined = parts[0].replace(
        values=_join([part.values for part in parts], axis),
        scales=_join([part.scales for part in parts], axis),
        tensor_scale=_joined_tensor_scale(parts, axis),
    )
    return ScaledArray._wrap(joined.with_layout(prepared=prepared), arrays[0]._transposed)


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


def _in_one_format(parts: list[Blocks], joins_rows: bool) -> list[Blocks]:
    formats = {part.format for part in parts}
    if len(formats) > 1 and not all(format.is_block_fp8 for format in formats):
        raise ValueError(f"The formats {[part.format for part in parts]} differ. {_REQUANTIZE}")
    cuts_block = joins_rows and any(part.shape[-2] % part.format.block_rows for part in parts[:-1])
    if len(formats) > 1 or cuts_block:
        parts = [part.with_row_scales() for part in parts]
    if len({part.scales.dtype for part in parts}) > 1:
        parts = [part.replace(scales=scales_as_float32(part.scales)) for part in parts]
    return parts


def _joined_tensor_scale(parts: list[Blocks], axis: int) -> Leaf | None:
    if all(part.tensor_scale is None for part in parts):
        return None
    parts = [
        part.replace(tensor_scale=np.ones(part.shape[:-2], F32))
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
    if not all(_known_equal(scales[0], other) for other in scales[1:]):
        raise ValueError(
            "Along the blocked axis, nvfp4 arrays join only if their tensor scales are known to "
            f"be equal, but they are {scales}. {_REQUANTIZE}"
        )
    return scales[0]


def _known_equal(x: Leaf, y: Leaf) -> bool:
    traced = isinstance(x, jax.core.Tracer) or isinstance(y, jax.core.Tracer)
    return x is y or (not traced and np.array_equal(x, y))


def _join(leaves: list[Leaf], axis: int) -> Leaf:
    return array_module(*leaves).concatenate(leaves, axis)
