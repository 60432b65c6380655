"""The public conversions between dense and block-scaled arrays."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxgemm._formats import BF16, F16, F32, find_format
from jaxgemm._primitives import conversions
from jaxgemm._scaled_array import ScaledArray


def quantize(
    x: ArrayLike, format: str, *, axis: int = -1, scale_rounding: str | None = None
) -> ScaledArray:
    """Converts an array to a block-scaled format.

    Values saturate. A block of zeros stays zero, and one that holds NaN or Inf decodes to NaN.

    Args:
        x: A floating-point array. A 1-D array is one row; float64 is rounded to float32 first.
        format: "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "fp8_1x128" or "fp8_128x128".
        axis: The axis the blocks lie along, one of the last two. Pick the one a product will sum.
        scale_rounding: MX takes "up" (the default) or "down" (the OCP rule). Block FP8 takes
            "nearest" (the default) or "up", which makes each scale a power of two.
    """
    spec = find_format(format)
    rounding = spec.roundings[0] if scale_rounding is None else scale_rounding
    if rounding not in spec.roundings:
        raise ValueError(
            f"{format} takes a scale_rounding of {' or '.join(map(repr, spec.roundings))}, "
            f"not {scale_rounding!r}."
        )
    if isinstance(x, ScaledArray):
        raise TypeError(f"{x} is already quantized. To change its format, `dequantize` it first.")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"`quantize` takes floats, not {x.dtype}. Use `x.astype(jnp.float32)`.")
    if not -x.ndim <= axis < x.ndim or axis % x.ndim < x.ndim - 2:
        raise ValueError(
            f"Blocks lie along one of the last two axes, but axis={axis} and the shape is "
            f"{x.shape}. Reshape the array, or move that axis with `jnp.moveaxis`."
        )
    transposed = axis % x.ndim != x.ndim - 1
    if x.dtype not in (BF16, F16):
        x = x.astype(F32)
    if x.ndim > 1:
        return ScaledArray._wrap(conversions.quantize(x, spec, rounding, transposed), transposed)
    row = conversions.quantize(x[None], spec, rounding, transposed=False)
    return ScaledArray._wrap(row.replace(values=row.values[0], scales=row.scales[0]))


def prepare(q: ScaledArray) -> ScaledArray:
    """Lays a weight out for the kernels that multiply it by bf16 or f16 activations.

    The result has the same numbers and size, and works wherever `q` does. Its leaves are private:
    read it through `.values` and `.scales`. Leaves on the host stay there.
    """
    if not isinstance(q, ScaledArray):
        raise TypeError(
            f"`prepare` takes a ScaledArray, not {type(q).__name__}. Call `quantize` first."
        )
    return ScaledArray._wrap(q._checked_blocks().with_layout(prepared=True), q._transposed)


def dequantize(q: ScaledArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Decodes a ScaledArray: its values times their scales in float32, then rounded to `dtype`."""
    if not isinstance(q, ScaledArray):
        raise TypeError(f"`dequantize` takes a ScaledArray, not {type(q).__name__}.")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"`dequantize` gives floats, not {dtype}. Convert its result instead.")
    if q.ndim == 1:
        return dequantize(q[None], dtype)[0]
    decoded = dtype if dtype in (BF16, F16) else F32
    return conversions.dequantize(q._checked_blocks(), decoded, q._transposed).astype(dtype)
