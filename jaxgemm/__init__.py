"""Fast matrix products for JAX, on its own CUDA kernels. On a CPU the same calls run as plain JAX.

`accelerate` moves an existing function or module onto them. The examples assume `import jax`,
`import jax.numpy as jnp` and `import jaxgemm`.
"""

import importlib
from types import ModuleType

from jaxgemm import _compat
from jaxgemm._api import compare as _compare
from jaxgemm._api import explain as _explain
from jaxgemm._api.axpy import axpy
from jaxgemm._api.compare import compare
from jaxgemm._api.explain import autotune, explain
from jaxgemm._api.gemm import gemm
from jaxgemm._api.orthogonalize import orthogonalize
from jaxgemm._api.products import dot_general, einsum, matmul
from jaxgemm._api.quantize import dequantize, prepare, quantize
from jaxgemm._api.ragged_dot import ragged_dot
from jaxgemm._api.remat import dots_saveable, remat_policy
from jaxgemm._api.scaled_matmul import scaled_matmul
from jaxgemm._api.training import quantized_dot_general, quantized_ragged_dot
from jaxgemm._checkpoint.safetensors import load_safetensors, save_safetensors
from jaxgemm._checkpoint.weights import load_weights
from jaxgemm._cuda import library as _library
from jaxgemm._cuda.plan.table import kernels
from jaxgemm._layers.cross_entropy import linear_cross_entropy
from jaxgemm._layers.mlp import mlp
from jaxgemm._layers.moe import moe
from jaxgemm._scaled.array import ScaledArray
from jaxgemm._scaled.concatenate import concatenate, stack
from jaxgemm._scaled.swizzle import swizzle_scales, unswizzle_scales
from jaxgemm._spec import errors as _errors
from jaxgemm._spec.names import publish as _publish
from jaxgemm._transform import modules as _modules
from jaxgemm._transform import packing as _packing
from jaxgemm._transform.accelerate import accelerate
from jaxgemm._transform.packing import Packed
from jaxgemm._transform.quantize_weights import quantize_weights
from jaxgemm._version import __version__ as __version__

__all__ = [
    "Packed",
    "ScaledArray",
    "accelerate",
    "autotune",
    "axpy",
    "compare",
    "concatenate",
    "dequantize",
    "dot_general",
    "dots_saveable",
    "einsum",
    "explain",
    "gemm",
    "kernels",
    "linear_cross_entropy",
    "load_safetensors",
    "load_weights",
    "matmul",
    "mlp",
    "moe",
    "orthogonalize",
    "prepare",
    "quantize",
    "quantize_weights",
    "quantized_dot_general",
    "quantized_ragged_dot",
    "ragged_dot",
    "remat_policy",
    "save_safetensors",
    "scaled_matmul",
    "stack",
    "swizzle_scales",
    "unswizzle_scales",
]

_library.register_if_present()
_compat.alias(_compat.MOVED)

# No pickle, repr or traceback should name a private module.
_publish("jaxgemm.array", ScaledArray)
_publish("jaxgemm.comparison", _compare.Comparison, _compare.Measurement)
_publish(
    "jaxgemm.errors",
    _errors.CannotRun,
    _errors.LibraryError,
    _errors.ProfilerBusy,
    _errors.ShapeError,
)
_publish("jaxgemm.modules", _modules.Answers, _modules.accelerated_class)
_publish("jaxgemm.packing", Packed, _packing.Packing)
_publish("jaxgemm.report", _explain.Report)
for _name in filter(str.islower, __all__):
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    # Flax is optional and slow to import, so `jaxgemm.flax` loads on first use.
    if name == "flax":
        return importlib.import_module("jaxgemm.flax")
    raise AttributeError(f"module 'jaxgemm' has no attribute {name!r}")
