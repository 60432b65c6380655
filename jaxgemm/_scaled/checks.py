"""Checks that a block-scaled array's leaves fit its format and each other."""

import numpy as np

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._spec.formats import E8M0, E8M0_CODES, F32, I8


def check_dtypes(blocks: Blocks) -> None:
    format, tensor_scale = blocks.format, blocks.tensor_scale
    element = blocks.layout.dtype(format.element) if format.has_nibbles else format.element
    if blocks.values.dtype != element:
        raise TypeError(
            f"{format} has {element} values, but these are {blocks.values.dtype}. "
            "Use `jaxgemm.quantize` to convert a dense array."
        )
    if blocks.scales.dtype not in format.scale_dtypes:
        names = " or ".join(str(E8M0 if x == E8M0_CODES else x) for x in format.scale_dtypes)
        raise TypeError(
            f"{format} has {names} scales, but these are "
            f"{blocks.scales.dtype}. Convert them, or name the format they belong to."
        )
    if tensor_scale is not None and not format.has_tensor_scale:
        raise ValueError(f"{format} has no tensor scale; only nvfp4 has. Pass `tensor_scale=None`.")
    if tensor_scale is not None and tensor_scale.dtype != F32:
        raise TypeError(f"The tensor scale must be float32, but is {tensor_scale.dtype}.")
    if blocks.zero_points is not None and not format.is_integer:
        raise ValueError(
            f"{format} has no zero points; only integers have. Pass `zero_points=None`."
        )
    if blocks.zero_points is not None and blocks.zero_points.dtype != I8:
        raise TypeError(
            f"Zero points must be int8, and signed as the codes are, but are "
            f"{blocks.zero_points.dtype}. Convert them."
        )
    if blocks.order is not None and (blocks.order.dtype != np.int32 or not format.is_integer):
        raise TypeError(f"{format} cannot have its columns' order in {blocks.order.dtype}.")


def check_shapes(blocks: Blocks) -> None:
    format, shape, tensor_scale = blocks.format, blocks.shape, blocks.tensor_scale
    if not shape:
        raise ValueError("A ScaledArray needs at least one axis, but its values are a scalar.")
    if tuple(blocks.scales.shape) != format.scales_shape(shape):
        raise ValueError(
            f"{format} values of shape {shape} need scales of shape {format.scales_shape(shape)}, "
            f"one for each {format.block_rows}x{format.block_length(shape[-1])} block, but the "
            f"scales have shape {tuple(blocks.scales.shape)}. The blocked axis is stored last."
        )
    if tensor_scale is not None and tuple(tensor_scale.shape) not in (shape[:-2], shape[:-1]):
        raise ValueError(
            f"Values of shape {shape} need a tensor scale of shape {shape[:-2]} (one a matrix) or "
            f"{shape[:-1]} (one a row), but it has shape {tuple(tensor_scale.shape)}."
        )
    if blocks.zero_points is not None and blocks.zero_points.shape != blocks.scales.shape:
        raise ValueError(
            f"Zero points need the scales' shape, {tuple(blocks.scales.shape)}, but have "
            f"{tuple(blocks.zero_points.shape)}."
        )
    shared = (*shape[:-2], 1, shape[-1])[-len(shape) :]
    if blocks.order is not None and tuple(blocks.order.shape) not in (shared, shape):
        raise ValueError(
            f"Values of shape {shape} need an order of the columns of shape {shared}, but it has "
            f"shape {tuple(blocks.order.shape)}. Columns that are sorted by group cannot be cut."
        )
