"""What XLA computes on a GPU instead of the kernels."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgemm._arrays.blocks import Blocks
from jaxgemm._arrays.epilogue import Epilogue
from jaxgemm._cuda.device import Gpu
from jaxgemm._cuda.emit.conversions import decode
from jaxgemm._portable.product import dense_product
from jaxgemm._program.op import in_plain_jax
from jaxgemm._program.product import Product
from jaxgemm._spec.axes import Axes, dot_general_order, positions
from jaxgemm._spec.formats import BF16, E2M1, E4M3, E8M0, F16, F32
from jaxgemm._spec.precision import Precision, is_highest

# `jax.nn.scaled_matmul` lowers to this target, but cannot itself be called while lowering. Unlike
# `lax.scaled_dot`, it does not decode NVFP4 first.
_SCALED_MATMUL = "__op$block_scaled_dot"


def product(op: Product, gpu: Gpu) -> jax.Array:
    """One that came from JAX is rounded as it was there, so that XLA writes no float32 result."""
    epilogue, dtypes = op.epilogue, {x.dtype for x in jax.tree.leaves(op)}
    is_narrow = op.dtype == BF16 or (op.dtype == F16 and not epilogue.activation)
    if not (op.yields and is_narrow and dtypes == {op.dtype}):
        return epilogue.after(functools.partial(_multiply, op, gpu), op.dtype)
    out = lax.dot_general(op.lhs, op.rhs, op.axes.dimension_numbers(), op.precision, op.dtype)
    out = out.transpose(positions(op.out_labels, dot_general_order(*op.axes[:2], op.axes.shared)))
    out = epilogue.replace(activation=None).apply(out)
    return Epilogue(activation=epilogue.activation).after(out.astype, op.dtype)


def _multiply(product: Product, gpu: Gpu, dtype: np.dtype) -> jax.Array:
    """The product without its Epilogue."""
    lhs, rhs, axes = product.lhs, product.rhs, product.axes
    scaled = sum(isinstance(x, Blocks) for x in (lhs, rhs)) if product.group_sizes is None else 0
    has_cores = scaled == 2 and gpu.has_scaled_tensor_cores
    if has_cores and _is_native(lhs, rhs, axes, product.precision):
        return _scaled_dot(lhs, rhs, axes).astype(dtype)
    if not (gpu.has_kernels and scaled):
        return in_plain_jax(product.with_epilogue(Epilogue(), dtype=dtype))[0]
    a, b = (decode(x, F32, gpu) if isinstance(x, Blocks) else x for x in (lhs, rhs))
    return dense_product(a, b, axes, dtype, lax.Precision.HIGHEST)


def _is_native(lhs: Blocks, rhs: Blocks, axes: Axes, precision: Precision) -> bool:
    """Whether the tensor cores take both operands in their stored layouts."""
    return (
        not is_highest(precision)
        and lhs.format.rule is rhs.format.rule
        and lhs.format.is_exact_in_bf16
        and axes.summed == axes.lhs[-1:] == axes.rhs[-1:]
        and axes.shared == axes.lhs[:-2] == axes.rhs[:-2]
        and min(lhs.ndim, rhs.ndim) >= 2
        and lhs.shape[-1] % lhs.format.block_length(1) == 0
    )


def _scaled_dot(lhs: Blocks, rhs: Blocks, axes: Axes) -> jax.Array:
    lhs, rhs = lhs.plain(), rhs.plain()
    lhs_scale, rhs_scale = (x.scales.view(E8M0) if x.format.is_mx else x.scales for x in (lhs, rhs))
    elements = {lhs.format.element, rhs.format.element}
    if not lhs.format.is_mx or (E4M3 in elements and E2M1 not in elements):  # cuDNN takes these.
        leaves = lhs.values, rhs.values, lhs_scale, rhs_scale
        a, b, *both = (x.reshape(-1, *x.shape[-2:]) for x in leaves)
        result = jax.ShapeDtypeStruct((*a.shape[:2], b.shape[1]), F32)
        multiply: Any = jax.ffi.ffi_call(_SCALED_MATMUL, result, custom_call_api_version=2)
        out = multiply(a, b, *both).reshape(*lhs.shape[:-1], rhs.shape[-2])
    else:
        scales = {"lhs_scale": lhs_scale, "rhs_scale": rhs_scale}
        options: dict[str, Any] = {"dimension_numbers": axes.dimension_numbers(), **scales}
        out = lax.scaled_dot(lhs.values, rhs.values, preferred_element_type=F32, **options)
    if lhs.tensor_scale is not None:
        out *= lhs.broadcastable_tensor_scale() * rhs.broadcastable_tensor_scale().mT
    order = dot_general_order(axes.lhs, axes.rhs, axes.shared)
    return lax.transpose(out, positions(axes.out, order))
