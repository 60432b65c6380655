"""Chooses the route that a product takes on a GPU, from its operands' types and axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm._axes import Axes, Labels, swap_last_two
from jaxgemm._blocks import Blocks, Operand
from jaxgemm._cuda.call import pad_to_multiples
from jaxgemm._cuda.conversions import RUN_LENGTH, dequantize
from jaxgemm._cuda.device import H100, Gpu
from jaxgemm._cuda.gemm import Request, Side, gemm, mx_gemm
from jaxgemm._cuda.kernel_table import kernel_table
from jaxgemm._formats import BF16, F16, F32
from jaxgemm._portable.product import dense_product
from jaxgemm._precision import Precision, is_highest


def product(
    lhs: Operand,
    rhs: Operand,
    *,
    gpu: Gpu,
    axes: Axes,
    dtype: np.dtype,
    precision: Precision,
    kernel: str | None,
) -> jax.Array:
    if math.prod(lhs.shape) * math.prod(rhs.shape) == 0:
        return jnp.zeros(axes.out_shape(lhs.shape, rhs.shape), dtype)
    if isinstance(lhs, Blocks) != isinstance(rhs, Blocks) and F16 in _dense_dtypes(lhs, rhs):
        multiply = functools.partial(product, gpu=gpu, precision=precision, kernel=kernel)
        return _in_two_bf16_parts(multiply, lhs, rhs, axes).astype(dtype)
    operands = [(lhs, axes.lhs), (rhs, axes.rhs)]
    request = Request(gpu, axes.out, dtype if dtype in (BF16, F16) else F32, kernel)
    out = _on_kernels(operands, axes.summed, request, is_highest(precision))
    if out is not None:
        return out.astype(dtype)

    if kernel is not None:
        kinds = " x ".join(str(x.format if isinstance(x, Blocks) else x.dtype) for x in (lhs, rhs))
        raise ValueError(f"Kernel {kernel!r} cannot run this {kinds} product. Pass `kernel=None`.")
    if _dense_dtypes(lhs, rhs) <= {BF16}:  # These routes promise more than TF32 gives.
        precision = lax.Precision.HIGHEST
    a, b = (_decoded(x, F32, gpu) for x in (lhs, rhs))
    return dense_product(a, b, axes, dtype, precision)


def check_forced_kernel(lhs: Operand, rhs: Operand, **params: Any) -> None:
    """Raises at trace time, and on every device alike, if the kernel cannot run the product."""
    if params["kernel"] not in kernel_table():
        raise ValueError(f"Unknown kernel {params['kernel']!r}. `jaxgemm.kernels()` lists them.")
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (lhs, rhs))
    jax.eval_shape(functools.partial(product, gpu=H100, **params), *types)


def _in_two_bf16_parts(
    multiply: Callable[..., jax.Array], lhs: Any, rhs: Any, axes: Axes
) -> jax.Array:
    """f16 x scaled. Scales overflow f16, but an f16 number is exactly the sum of two bf16 ones."""
    if isinstance(lhs, Blocks):
        lhs, rhs, axes = rhs, lhs, axes.swapped()
    x = lhs.astype(F32)
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    parts = jnp.stack([high, jnp.where(jnp.isfinite(x), x - high, 0)]).astype(BF16)
    part = axes.unused_label()
    stacked = Axes((part, *axes.lhs), axes.rhs, (part, *axes.out))
    return multiply(parts, rhs, axes=stacked, dtype=F32).sum(0)


def _on_kernels(
    operands: list[tuple[Any, Labels]], summed: Labels, request: Request, highest: bool
) -> jax.Array | None:
    """The product, or None if XLA has to do it."""
    formats = [x.format for x, _ in operands if isinstance(x, Blocks)]
    if not _dense_dtypes(*(x for x, _ in operands)) <= {BF16, F16}:
        return None
    if any(_tensor_scale_is_summed(x, labels, summed) for x, labels in operands):
        return None
    forced_family = kernel_table()[request.kernel].family if request.kernel else None
    narrow = [_along_blocks(x, labels, summed) for x, labels in operands]

    if narrow[0] and narrow[1] and not highest and forced_family != "half":
        if all(format.is_block_fp8 for format in formats):
            return gemm(narrow[0], narrow[1], request)
        if all(format.is_mx for format in formats) and _has_columns(operands):
            return mx_gemm(narrow[0], narrow[1], request)

    sides = []
    for (x, labels), side in zip(operands, narrow, strict=True):
        if not (highest and isinstance(x, Blocks) and x.format.is_block_fp8):
            sides.append(_half_side(x, labels, summed, request.gpu))
        elif side is not None:
            # Decoding would round. The codes alone are exact in bf16, and the scales meet the sums.
            sides.append(side._replace(values=side.values.astype(BF16)))
        else:
            return None
    return gemm(sides[0], sides[1], request)


def _has_columns(operands: list[tuple[Any, Labels]]) -> bool:
    """Whether rhs's stored rows are the result's columns, which the MX guard relies on."""
    (_, lhs), (_, rhs) = operands
    return len(rhs) > 1 and rhs[-2] not in lhs


def _along_blocks(x: Operand, labels: Labels, summed: Labels) -> Side | None:
    """`x` undecoded, if the product sums along its blocks and nothing else."""
    if not isinstance(x, Blocks):
        return None
    values, scales = x.plain().values, x.scales
    if x.format.block_rows > 1 and summed == labels[-2:-1]:
        values, scales, labels = values.mT, scales.mT, swap_last_two(labels)
    if summed != labels[-1:]:
        return None
    return Side(pad_to_multiples(values, RUN_LENGTH), labels, scales, x.format.block_rows)


def _half_side(x: Operand, labels: Labels, summed: Labels, gpu: Gpu) -> Side:
    if not isinstance(x, Blocks) or x.tensor_scale is None:
        return Side(_decoded(x, BF16, gpu), labels)
    # Without its tensor scale NVFP4 is exact in bf16, so that scale waits for the float32 sums.
    values = _decoded(x.replace(tensor_scale=None), BF16, gpu)
    factors = x.broadcastable_tensor_scale()
    if factors.size > 1:
        shape = [1 if label in summed else n for label, n in zip(labels, x.shape, strict=True)]
        factors = jnp.broadcast_to(factors, shape)
    return Side(values, labels, factors=factors)


def _tensor_scale_is_summed(x: Operand, labels: Labels, summed: Labels) -> bool:
    if not isinstance(x, Blocks) or x.tensor_scale is None:
        return False
    return any(n > 1 and k in summed for k, n in zip(labels, x.tensor_scale.shape, strict=False))


def _dense_dtypes(*operands: Operand) -> set[np.dtype]:
    return {x.dtype for x in operands if not isinstance(x, Blocks)}


def _decoded(x: Operand, dtype: np.dtype, gpu: Gpu) -> jax.Array:
    return dequantize(x, gpu=gpu, dtype=dtype, transposed=False) if isinstance(x, Blocks) else x
