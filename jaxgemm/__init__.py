"""Batched and block-scaled matrix products for JAX, on its own Hopper kernels."""

import importlib
from types import ModuleType

from jaxgemm._axpy import axpy
from jaxgemm._checkpoint.safetensors import load_safetensors, save_safetensors
from jaxgemm._concatenate import concatenate
from jaxgemm._cuda import library as _library
from jaxgemm._cuda.kernel_table import kernels
from jaxgemm._explain import autotune, explain
from jaxgemm._gemm import gemm
from jaxgemm._products import dot_general, einsum, matmul
from jaxgemm._quantize import dequantize, prepare, quantize
from jaxgemm._ragged_dot import ragged_dot
from jaxgemm._remat import dots_saveable
from jaxgemm._scaled_array import ScaledArray
from jaxgemm._scaled_matmul import scaled_matmul
from jaxgemm._swizzle import swizzle_scales, unswizzle_scales
from jaxgemm._training import quantized_dot_general
from jaxgemm._version import __version__ as __version__

__all__ = [
    "ScaledArray",
    "autotune",
    "axpy",
    "concatenate",
    "dequantize",
    "dot_general",
    "dots_saveable",
    "einsum",
    "explain",
    "gemm",
    "kernels",
    "load_safetensors",
    "matmul",
    "prepare",
    "quantize",
    "quantized_dot_general",
    "ragged_dot",
    "save_safetensors",
    "scaled_matmul",
    "swizzle_scales",
    "unswizzle_scales",
]

_library.register_if_present()


def __getattr__(name: str) -> ModuleType:
    # Flax is optional and slow to import, so `jaxgemm.flax` loads on first use.
    if name == "flax":
        return importlib.import_module("jaxgemm.flax")
    raise AttributeError(f"module 'jaxgemm' has no attribute {name!r}")
