"""Batched and block-scaled matrix products for JAX, on its own Hopper kernels."""

from jaxgemm._concatenate import concatenate
from jaxgemm._cuda.kernel_table import kernels
from jaxgemm._products import dot_general, einsum, matmul
from jaxgemm._quantize import dequantize, quantize
from jaxgemm._scaled_array import ScaledArray
from jaxgemm._scaled_matmul import scaled_matmul
from jaxgemm._swizzle import swizzle_scales, unswizzle_scales

__version__ = "0.1.0"

__all__ = [
    "ScaledArray",
    "concatenate",
    "dequantize",
    "dot_general",
    "einsum",
    "kernels",
    "matmul",
    "quantize",
    "scaled_matmul",
    "swizzle_scales",
    "unswizzle_scales",
]
