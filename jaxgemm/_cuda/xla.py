"""What XLA computes on a GPU instead of the kernels."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgemm._axes import Axes, dot_general_order, positions
from jaxgemm._blocks import Blocks, Operand
from jaxgemm._cuda.conversions import dequantize
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.launch import XLA, CannotRun, Request
from jaxgemm._cuda.notes import note
from jaxgemm._epilogue import Epilogue
from jaxgemm._formats import BF16, E8M0, F16, F32
from jaxgemm._portable.product import dense_product
from jaxgemm._portable.product import product as portable_product
from jaxgemm._precision import Precision, is_highest

_KERNEL_TYPES = (BF16, F16, F32, np.dtype(np.float64))


def takes_over(lhs: Operand, rhs: Operand, request: Request, precision: Precision) -> bool:
    dense = [x.dtype for x in (lhs, rhs) if not isinstance(x, Blocks)]
    if request.pick == XLA:
        reason = "it was measured to be quicker"
    elif math.prod(lhs.shape) * math.prod(rhs.shape) == 0:
        return True
    elif not request.gpu.has_kernels:
        reason = f"there are no kernels for an {request.gpu.name}"
    elif any(dtype not in _KERNEL_TYPES for dtype in dense):
        reason = f"no kernel takes {dense[0]}"
    elif not isinstance(precision, lax.Precision) and any(x.itemsize > 2 for x in dense):
        reason = f"`precision` names the algorithm {precision}"
    else:
        return False
    if request.pick not in (None, XLA):
        raise CannotRun(
            f"Kernel {request.pick!r} cannot run this product: {reason}. Pass `kernel=None`."
        )
    note(f"XLA: computes the product, since {reason}")
    return True


def product(
    lhs: Operand,
    rhs: Operand,
    epilogue: Epilogue | None,
    *,
    gpu: Gpu,
    axes: Axes,
    dtype: np.dtype,
    precision: Precision,
) -> jax.Array:
    def multiply(dtype: np.dtype) -> jax.Array:
        both = isinstance(lhs, Blocks) and isinstance(rhs, Blocks)
        if both and gpu.has_scaled_tensor_cores and _is_native(lhs, rhs, axes, precision):
            return _scaled_dot(lhs, rhs, axes).astype(dtype)
        if not gpu.has_kernels or not any(isinstance(x, Blocks) for x in (lhs, rhs)):
            return portable_product(lhs, rhs, axes=axes, dtype=dtype, precision=precision)
        a, b = (
            dequantize(x, gpu=gpu, dtype=F32, transposed=False) if isinstance(x, Blocks) else x
            for x in (lhs, rhs)
        )
        return dense_product(a, b, axes, dtype, lax.Precision.HIGHEST)

    return multiply(dtype) if epilogue is None else epilogue.after(multiply, dtype)


def _is_native(lhs: Any, rhs: Any, axes: Axes, precision: Precision) -> bool:
    """Whether `lax.scaled_dot` takes the pair as it lies."""
    return (
        not is_highest(precision)
        and lhs.format.block_cols == rhs.format.block_cols <= 32
        and axes.summed == axes.lhs[-1:] == axes.rhs[-1:]
        and axes.shared == axes.lhs[:-2] == axes.rhs[:-2]
        and min(lhs.ndim, rhs.ndim) >= 2
        and lhs.shape[-1] % lhs.format.block_cols == 0
    )


def _scaled_dot(lhs: Any, rhs: Any, axes: Axes) -> jax.Array:
    lhs, rhs = lhs.plain(), rhs.plain()
    lhs_scale, rhs_scale = (x.scales.view(E8M0) if x.format.is_mx else x.scales for x in (lhs, rhs))
    out = lax.scaled_dot(
        lhs.values,
        rhs.values,
        lhs_scale=lhs_scale,
        rhs_scale=rhs_scale,
        dimension_numbers=axes.dimension_numbers(),
        preferred_element_type=F32,
    )
    if lhs.tensor_scale is not None:
        out *= lhs.broadcastable_tensor_scale() * rhs.broadcastable_tensor_scale().mT
    order = dot_general_order(axes.lhs, axes.rhs, axes.shared)
    return lax.transpose(out, positions(axes.out, order))
