"""The public conversions between dense and block-scaled arrays."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._arrays.limits import check_axes
from jaxgemm._arrays.meshes import gathered
from jaxgemm._arrays.nibbles import Layout
from jaxgemm._primitives import conversions
from jaxgemm._program.conversions import Dequantize, Quantize, quantizable
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._spec.axes import as_axis
from jaxgemm._spec.formats import BF16, F16, F32, Format, find_format


def quantize(
    x: ArrayLike,
    format: str,
    *,
    axis: int = -1,
    scale_rounding: str | None = None,
    zero_points: bool = False,
) -> ScaledArray:
    """Converts an array to a block-scaled format.

    Values saturate. A block of zeros stays zero, and one that holds NaN or Inf decodes to NaN.
    Sizes need not be multiples of the block. It has no derivative.

    Args:
        x: A floating-point array. A 1-D array is one row; float64 is rounded to float32 first.
        format: "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "fp8_1x128", "fp8_128x128", "fp8_row", or
            "int4_" or "int8_" followed by "1x32", "1x64", "1x128" or "row".
        axis: The axis the blocks lie along, one of the last two. Pick the one a product will sum.
        scale_rounding: MX takes "up" (the default) or "down" (the OCP rule). Block FP8 takes
            "nearest" (the default) or "up", which makes each scale a power of two.
        zero_points: For integer formats: whether each block's codes span its own range, instead
            of one that is symmetric about zero.

    Returns:
        A ScaledArray with the shape of `x`.

    Raises:
        TypeError: If `x` does not hold real floats, or is quantized already.
        ValueError: If `format` is unknown, does not take that `scale_rounding` or `zero_points`,
            or `axis` is not one of the last two.

    Examples:
        >>> q = jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4")
        >>> q
        ScaledArray('mxfp4', shape=(2, 64))
        >>> q.scales.shape  # One for each 32 values.
        (2, 2)
    """
    spec = find_format(format)
    rounding = spec.roundings[0] if scale_rounding is None else scale_rounding
    if rounding not in spec.roundings:
        raise ValueError(
            f"{format} takes a scale_rounding of {' or '.join(map(repr, spec.roundings))}, "
            f"not {scale_rounding!r}."
        )
    if not isinstance(zero_points, bool | np.bool_):
        raise TypeError(f"`zero_points` must be True or False, not {zero_points!r:.80}.")
    if zero_points and not spec.is_integer:
        raise ValueError(
            f"{format} has no zero points; only integers have. Pass `zero_points=False`."
        )
    if isinstance(x, ScaledArray):
        raise TypeError(f"{x} is already quantized. To change its format, `dequantize` it first.")
    x, axis = jnp.asarray(x), as_axis(axis)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"`quantize` takes floats, not {x.dtype}. Use `x.astype(jnp.float32)`.")
    if not -x.ndim <= axis < x.ndim or axis % x.ndim < x.ndim - 2:
        raise ValueError(
            f"Blocks lie along one of the last two axes, but axis={axis} and the shape is "
            f"{x.shape}. Reshape the array, or move that axis with `jnp.moveaxis`."
        )
    check_axes(x)
    return quantized(x, spec, rounding, axis % x.ndim != x.ndim - 1, bool(zero_points))


def quantized(
    x: jax.Array, format: Format, rounding: str, transposed: bool = False, zero_points: bool = False
) -> ScaledArray:
    rows = quantizable(x if x.ndim > 1 else x[None])
    op = Quantize(rows, format, rounding, (int(transposed),), zero_points)
    (blocks,) = conversions.quantize(op)
    if x.ndim == 1:
        blocks = blocks.replace(values=blocks.values[0]).map_scales(lambda leaf: leaf[0])
    return ScaledArray._wrap(blocks, transposed)


def prepare(q: ScaledArray, *, layout: int | None = None) -> ScaledArray:
    """Lays a weight out for the kernels that multiply it by bf16 or f16 activations.

    Call it once for a weight that is used many times. `load_weights` and `quantize_weights` return
    prepared weights.

    Args:
        q: The weight. Leaves on the host stay there.
        layout: 2 by default. Pass 1 only to build the target for a checkpoint that holds it.

    Returns:
        A ScaledArray with the same numbers and size, which works wherever `q` does. Its leaves
            are private: read it through `.values` and `.scales`.

    Raises:
        TypeError: If `q` is no ScaledArray.
        ValueError: If its format has no such `layout`.

    Examples:
        >>> jaxgemm.prepare(jaxgemm.quantize(jnp.ones((2, 64)), "mxfp4"))
        ScaledArray('mxfp4', shape=(2, 64), prepared)
    """
    if not isinstance(q, ScaledArray):
        raise TypeError(
            f"`prepare` takes a ScaledArray, not {type(q).__name__}. Call `quantize` first."
        )
    blocks = q._checked_blocks()
    return q._with(blocks.with_layout(find_layout(blocks.format, layout)), q._transposed)


def find_layout(format: Format, layout: int | None) -> Layout:
    layouts = range(format.since, Layout.V2 + 1)
    if layout is not None and (isinstance(layout, bool) or layout not in layouts):
        raise ValueError(
            f"{format} takes a layout of {' or '.join(map(str, layouts))}, not {layout!r}."
        )
    return Layout.V2 if layout is None else Layout(layout)


def dequantize(q: ScaledArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Decodes a ScaledArray: its values times their scales in float32, then rounded to `dtype`.

    Args:
        q: The array to decode.
        dtype: A floating-point dtype.

    Returns:
        A dense array with the shape of `q`.

    Raises:
        TypeError: If `q` is no ScaledArray, or `dtype` is no floating-point type.

    Examples:
        >>> q = jaxgemm.quantize(jnp.array([0.6, 2.9, -6.0]), "mxfp4")
        >>> jaxgemm.dequantize(q)
        Array([ 0.5,  3. , -6. ], dtype=float32)
    """
    if not isinstance(q, ScaledArray):
        raise TypeError(f"`dequantize` takes a ScaledArray, not {type(q).__name__}.")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"`dequantize` gives floats, not {dtype}. Convert its result instead.")
    check_axes(q)
    if q.ndim == 1:
        return dequantize(q[None], dtype)[0]
    decoded = dtype if dtype in (BF16, F16) else F32
    blocks = q._checked_blocks()
    dense = conversions.dequantize(Dequantize(blocks.replace(order=None), decoded, q._transposed))
    if blocks.order is not None:
        places = jnp.argsort(blocks.order)
        dense = gathered(dense, *((places.mT, -2) if q._transposed else (places, -1)))
    return dense.astype(dtype)
