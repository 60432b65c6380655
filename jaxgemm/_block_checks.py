"""Checks that a block-scaled array's leaves fit its format and each other."""

from jaxgemm._blocks import Blocks
from jaxgemm._formats import E8M0, E8M0_CODES, F32, Format
from jaxgemm._nibbles import INTERLEAVED


def _scale_dtype_names(format: Format) -> str:
    return " or ".join(str(E8M0 if d == E8M0_CODES else d) for d in format.scale_dtypes)


def check_dtypes(blocks: Blocks) -> None:
    format, tensor_scale = blocks.format, blocks.tensor_scale
    element = INTERLEAVED if blocks.interleaved else format.element
    if blocks.values.dtype != element:
        raise TypeError(
            f"{format} has {element} values, but these are {blocks.values.dtype}. "
            "Use `jaxgemm.quantize` to convert a dense array."
        )
    if blocks.scales.dtype not in format.scale_dtypes:
        raise TypeError(
            f"{format} has {_scale_dtype_names(format)} scales, but these are "
            f"{blocks.scales.dtype}. Convert them, or name the format they belong to."
        )
    if tensor_scale is not None and not format.has_tensor_scale:
        raise ValueError(f"{format} has no tensor scale; only nvfp4 has. Pass `tensor_scale=None`.")
    if tensor_scale is not None and tensor_scale.dtype != F32:
        raise TypeError(f"The tensor scale must be float32, but is {tensor_scale.dtype}.")


def check_shapes(blocks: Blocks) -> None:
    format, shape, tensor_scale = blocks.format, blocks.shape, blocks.tensor_scale
    if not shape:
        raise ValueError("A ScaledArray needs at least one axis, but its values are a scalar.")
    if tuple(blocks.scales.shape) != format.scales_shape(shape):
        raise ValueError(
            f"{format} values of shape {shape} need scales of shape {format.scales_shape(shape)}, "
            f"one for each {format.block_rows}x{format.block_cols} block, but the scales have "
            f"shape {tuple(blocks.scales.shape)}. The blocked axis is stored last."
        )
    if tensor_scale is not None and tuple(tensor_scale.shape) not in (shape[:-2], shape[:-1]):
        raise ValueError(
            f"Values of shape {shape} need a tensor scale of shape {shape[:-2]} (one a matrix) or "
            f"{shape[:-1]} (one a row), but it has shape {tuple(tensor_scale.shape)}."
        )
